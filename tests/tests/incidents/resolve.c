/* resolve NAME COUNT: looks NAME up COUNT times, and fails if any lookup does. */
#include <netdb.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    for (int left = argc == 3 ? atoi(argv[2]) : 0; left > 0; left--) {
        struct addrinfo *found;
        if (getaddrinfo(argv[1], "53", NULL, &found) != 0)
            return 1;
        freeaddrinfo(found);
    }
    return 0;
}
