// Looks a name up with Go's own resolver, prints one line, and stays until it is killed.
package main

import (
	"fmt"
	"net"
	"os"
	"time"
)

func main() {
	if found, err := net.LookupHost(os.Args[1]); err != nil || len(found) == 0 {
		fmt.Println(err)
	} else {
		fmt.Println(found[0])
	}
	time.Sleep(time.Hour)
}
