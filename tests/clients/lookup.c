/* Looks a name up with the C library, prints one line, and stays until it is killed. */
#include <netdb.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    char address[64];
    int error = argc > 1 ? getaddrinfo(argv[1], NULL, &hints, &found) : EAI_NONAME;
    if (!error)
        error = getnameinfo(found->ai_addr, found->ai_addrlen, address, sizeof address, NULL, 0, NI_NUMERICHOST);
    printf("%s\n", error ? gai_strerror(error) : address);
    fflush(stdout);
    pause();
}
