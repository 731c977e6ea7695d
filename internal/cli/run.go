package cli

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/chain"
	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/sandbox"
)

const builtInNetwork = `{"cniVersion": "1.0.0", "name": "cleat-run", "plugins": [
	{"type": "cleat", "subnets": ["10.213.0.0/22"], "capabilities": {"portMappings": true}}]}`

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run a command in a fresh network namespace, attached to a network",
		Long: `Run a command in a fresh network namespace, attached to a configured network or to a built-in one
(10.213.0.0/22, with masquerade). Signals go on to the command, and the attachment ends with it.
Only the network is its own: files, users and processes are the host's.

It exits with the command's status, or 128 plus the signal that ended it. 125 means that attaching
or detaching failed, 126 that the command could not be started, and 127 that it was not found.`,
		Example: "  cleat run -- ip addr\n  cleat run -p 8080:80 --network web -- python3 -m http.server 80",
		Args:    cobra.MinimumNArgs(1),
	}
	cmd.Flags().SetInterspersed(false)
	confDir, binDir := confDirFlag(cmd), binDirFlag(cmd)
	var ports portList
	cmd.Flags().VarP(&ports, "publish", "p", "publish a port, as [HOST-IP:]HOST-PORT:PORT[/tcp|udp|sctp]; repeatable")
	network := cmd.Flags().String("network", "", "the `name` of a network in --conf-dir (default: the built-in one)")
	_ = cmd.RegisterFlagCompletionFunc("network", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		networks, _ := chain.LoadDir(*confDir)
		return networkNames(networks), cobra.ShellCompDirectiveNoFileComp
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		status := sandbox.Failed
		var job sandbox.Job
		ownDir, cleanUp, err := ownPluginDir()
		if err == nil {
			defer cleanUp()
			job, err = newJob(*network, *confDir, []string{*binDir, ownDir}, ports)
		}
		if err == nil {
			status, err = job.Run(args)
		}
		if err != nil {
			report(cmd.ErrOrStderr(), err)
		}
		return exitStatus(status)
	}
	return cmd
}

// ownPluginDir returns a directory in which this program is called cleat, so that that type works with nothing installed.
func ownPluginDir() (dir string, cleanUp func(), err error) {
	self, err := os.Executable()
	if err != nil || filepath.Base(self) == "cleat" {
		return filepath.Dir(self), func() {}, err
	}
	if dir, err = os.MkdirTemp("", "cleat-run-"); err != nil {
		return "", nil, err
	}
	return dir, func() { _ = os.RemoveAll(dir) }, os.Symlink(self, filepath.Join(dir, "cleat"))
}

func newJob(name, confDir string, binDirs []string, ports portList) (job sandbox.Job, err error) {
	job = sandbox.Job{Ports: ports, BinDirs: binDirs}
	if name == "" {
		slices.Reverse(job.BinDirs)
		job.Network, err = chain.Parse([]byte(builtInNetwork))
		return job, err
	}
	networks, problems := chain.LoadDir(confDir)
	i := slices.IndexFunc(networks, func(network chain.Network) bool { return network.Name == name })
	if i < 0 {
		err = fmt.Errorf("%s has no network %q; it has %q", confDir, name, networkNames(networks))
		for _, problem := range problems {
			err = fmt.Errorf("%w\nskipped %w", err, problem)
		}
		return job, err
	}
	job.Network = networks[i].List
	if len(ports) > 0 && !slices.ContainsFunc(job.Network.Plugins, func(p chain.Plugin) bool { return p.Capabilities["portMappings"] }) {
		return job, fmt.Errorf(`network %s cannot publish ports; give it a portmap plugin with "capabilities": {"portMappings": true}`, name)
	}
	return job, nil
}

func networkNames(networks []chain.Network) (names []string) {
	for _, network := range networks {
		names = append(names, network.Name)
	}
	return names
}

// portList is the value of --publish.
type portList []sandbox.Port

func (*portList) Type() string   { return "port" }
func (*portList) String() string { return "" }

func (l *portList) Set(text string) error {
	spec, protocol, hasProtocol := strings.Cut(text, "/")
	port := sandbox.Port{Protocol: ledger.TCP}
	if hasProtocol {
		port.Protocol = ledger.Protocol(strings.ToLower(protocol))
	}
	cut := strings.LastIndexByte(spec, ':')
	host, inner := spec[:max(cut, 0)], spec[cut+1:]
	if bound, err := netip.ParseAddrPort(host); err == nil {
		port.HostIP, host = bound.Addr(), strconv.Itoa(int(bound.Port()))
	}
	hostPort, hostErr := strconv.ParseUint(host, 10, 16)
	containerPort, innerErr := strconv.ParseUint(inner, 10, 16)
	if hostErr != nil || innerErr != nil || hostPort == 0 || containerPort == 0 || port.Protocol.Number() == 0 {
		return fmt.Errorf("write it like 8080:80, 53:53/udp or 127.0.0.1:8080:80, with ports from 1 to 65535")
	}
	port.HostPort, port.ContainerPort = uint16(hostPort), uint16(containerPort)
	*l = append(*l, port)
	return nil
}
