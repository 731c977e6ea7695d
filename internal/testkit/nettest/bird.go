package nettest

import (
	"bufio"
	"fmt"
	"net"
	"strings"
)

// BIRDProgram is one of Debian's BIRD daemons, as a package and a program in it.
type BIRDProgram struct{ Package, Name string }

// The daemons. Calico's is a fork of BIRD 1.6, which has a program for each address family.
var (
	BIRD1     = BIRDProgram{"bird", "bird"}
	BIRD1IPv6 = BIRDProgram{"bird", "bird6"}
	BIRD2     = BIRDProgram{"bird2", "bird"}
)

// BIRD is a running BGP router.
type BIRD struct {
	*Daemon
	host *Host
	// file is the path of its configuration and of its socket, without their suffixes.
	file string
}

// StartBIRD runs a router with a configuration, and waits until it takes commands.
func (h *Host) StartBIRD(program BIRDProgram, config string) *BIRD {
	h.t.Helper()
	b := &BIRD{host: h, file: "/run/" + program.Package + "-" + program.Name}
	b.write(config)
	b.Daemon = h.Start(nil, h.Unpacked(program.Package)+"/usr/sbin/"+program.Name, "-f", "-c", b.file+".conf", "-s", b.file+".ctl")
	Eventually(h.t, "BIRD to start", func() bool {
		if b.Ended() {
			h.t.Fatalf("BIRD has ended: %s", b.Log())
		}
		_, err := b.ask("show status")
		return err == nil
	})
	return b
}

func (b *BIRD) write(config string) { b.host.WriteFile(b.file+".conf", "log stderr all;\n"+config) }

// Configure replaces the configuration.
func (b *BIRD) Configure(config string) {
	b.host.t.Helper()
	b.write(config)
	if answer := b.Ask("configure"); !strings.Contains(answer, "Reconfigur") {
		b.host.t.Fatalf("BIRD refuses its configuration: %s", answer)
	}
}

// Ask sends one of birdc's commands. Lines of the answer keep their reply codes.
func (b *BIRD) Ask(format string, args ...any) string {
	b.host.t.Helper()
	answer, err := b.ask(fmt.Sprintf(format, args...))
	if err != nil {
		b.host.t.Fatalf("ask BIRD: %v", err)
	}
	return answer
}

func (b *BIRD) ask(command string) (string, error) {
	var answer strings.Builder
	err := b.host.Do(func() error {
		conn, err := net.Dial("unix", b.file+".ctl")
		if err != nil {
			return err
		}
		defer conn.Close()
		fmt.Fprintln(conn, command)
		// The greeting and the answer each end in a line that has a space after its code.
		lines := bufio.NewScanner(conn)
		for ends := 0; ends < 2 && lines.Scan(); {
			line := lines.Text()
			if answer.WriteString(line + "\n"); len(line) > 4 && line[0] != ' ' && line[4] == ' ' {
				ends++
			}
		}
		return lines.Err()
	})
	return answer.String(), err
}
