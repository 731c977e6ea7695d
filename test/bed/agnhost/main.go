// Agnhost stands in for the program of that name in Kubernetes's test image. It has the commands and flags that the
// ClusterNetworkPolicy conformance suite uses, over IPv4:
//
//	agnhost connect --timeout=3s --protocol=tcp|udp|sctp ADDRESS:PORT
//	agnhost serve-hostname --tcp|--udp --http=false --port PORT
//	agnhost netexec --http-port PORT --udp-port PORT --udp-listen-addresses ADDRESS
//	SERVE_SCTP_PORT_9003=text agnhost porter
//
// It serves no HTTP, for which the suite never asks.
package main

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"
)

var commands = map[string]func(args []string) error{
	"connect": runConnect, "serve-hostname": runServeHostname, "netexec": runNetexec, "porter": runPorter,
}

func main() {
	err := errors.New("usage: agnhost connect|serve-hostname|netexec|porter [FLAGS]")
	if len(os.Args) > 1 && commands[os.Args[1]] != nil {
		err = commands[os.Args[1]](os.Args[2:])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func runConnect(args []string) error {
	timeout := flag.Duration("timeout", 3*time.Second, "how long to wait for an answer")
	protocol := flag.String("protocol", "tcp", "tcp, udp or sctp")
	if err := flag.CommandLine.Parse(args); err != nil {
		return err
	}
	server, err := netip.ParseAddrPort(flag.Arg(0))
	if err != nil {
		return fmt.Errorf("the server must be ADDRESS:PORT: %w", err)
	}
	return connect(*protocol, server, *timeout)
}

func runServeHostname(args []string) error {
	tcp, udp := flag.Bool("tcp", false, "serve TCP"), flag.Bool("udp", false, "serve UDP")
	http := flag.Bool("http", true, "must be false")
	port := flag.Uint("port", 0, "the port")
	if err := flag.CommandLine.Parse(args); err != nil {
		return err
	}
	if *http || *tcp == *udp {
		return errors.New("give --http=false, and one of --tcp and --udp")
	}
	protocol := "udp"
	if *tcp {
		protocol = "tcp"
	}
	return serveHostname(protocol, netip.IPv4Unspecified(), *port)
}

func runNetexec(args []string) error {
	var addr netip.Addr
	flag.TextVar(&addr, "udp-listen-addresses", netip.IPv4Unspecified(), "one address")
	port := flag.Uint("udp-port", 0, "the port")
	flag.Uint("http-port", 0, "ignored")
	if err := flag.CommandLine.Parse(args); err != nil {
		return err
	}
	return serveHostname("udp", addr, *port)
}

func serveHostname(protocol string, addr netip.Addr, port uint) error {
	name, err := os.Hostname()
	if err != nil {
		return err
	}
	return serve(protocol, netip.AddrPortFrom(addr, uint16(port)), name)
}

// runPorter serves the first port that the environment names.
func runPorter([]string) error {
	for _, variable := range os.Environ() {
		if rest, found := strings.CutPrefix(variable, "SERVE_SCTP_PORT_"); found {
			number, text, _ := strings.Cut(rest, "=")
			port, err := strconv.ParseUint(number, 10, 16)
			if err != nil {
				return fmt.Errorf("%s: %w", variable, err)
			}
			return serve("sctp", netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(port)), text)
		}
	}
	return errors.New("set SERVE_SCTP_PORT_<PORT>")
}
