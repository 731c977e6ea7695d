package cli

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/cni/conflist"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/frontend/sandbox"
	"github.com/cleatnet/cleat/internal/ledger"
)

const builtInNetwork = `{"cniVersion": "1.0.0", "name": "cleat-run", "plugins": [
	{"type": "cleat", "subnets": ["10.213.0.0/22"], "ipMasqExempt": %s, "capabilities": {"portMappings": true}}]}`

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run a command in a fresh network namespace, attached to a network",
		Long: `Run a command in a fresh network namespace, attached to a configured network or to a built-in one
(10.213.0.0/22, with masquerade). Signals are passed on to the command, and the attachment ends with it.
The command still sees the host's files, users and processes.

It exits with the command's status, or 128 plus the signal that ended it. 125 means that attaching
or detaching failed, 126 that the command could not be started, and 127 that it was not found.`,
		Example: "  cleat run -- ip addr\n  cleat run -p 8080:80 --network web -- python3 -m http.server 80\n" +
			"  cleat run -p 10000-20000:10000-20000/udp --allow-from 10.0.0.0/8 -- ./relay",
		Args: cobra.MinimumNArgs(1),
	}
	cmd.Flags().SetInterspersed(false)
	confDir, binDir := confDirFlag(cmd), binDirFlag(cmd)
	var ports portList
	cmd.Flags().VarP(&ports, "publish", "p",
		"publish a port or a range, as [HOST-IP:]HOST-PORT[-LAST]:PORT[-LAST][/tcp|udp|sctp]; repeatable")
	sources := cmd.Flags().StringSlice("allow-from", nil, "let only these `networks` use the published ports")
	exempt := cmd.Flags().StringSlice("masquerade-exempt", nil,
		"let these `networks` see the command's own address, on the built-in network")
	network := cmd.Flags().String("network", "", "the `name` of a network in --conf-dir (default: the built-in one)")
	cmd.MarkFlagsMutuallyExclusive("network", "masquerade-exempt")
	_ = cmd.RegisterFlagCompletionFunc("network", func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		networks, _ := conflist.LoadDir(*confDir)
		return networkNames(networks), cobra.ShellCompDirectiveNoFileComp
	})
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		status := sandbox.Failed
		var job sandbox.Job
		ownDir, cleanUp, err := ownPluginDir()
		if err == nil {
			defer cleanUp()
			job, err = newJob(*network, *confDir, []string{*binDir, ownDir}, ports, *exempt)
		}
		if err == nil && cmd.Flags().Changed("allow-from") {
			err = ports.restrict(*sources)
		}
		if err == nil {
			err = requireOwnPlugins(job)
		}
		if err == nil {
			status, err = job.Run(args)
		}
		if err != nil {
			report(cmd.ErrOrStderr(), err)
		}
		return display.ExitStatus(status)
	}
	return cmd
}

// ownPluginDir returns a directory in which this program has the name "cleat", so that the plugin of that name works
// even if nothing is installed.
func ownPluginDir() (dir string, cleanUp func(), err error) {
	self, err := program.Self()
	if err != nil || filepath.Base(self) == "cleat" {
		return filepath.Dir(self), func() {}, err
	}
	if dir, err = os.MkdirTemp("", "cleat-run-"); err != nil {
		return "", nil, err
	}
	return dir, func() { _ = os.RemoveAll(dir) }, os.Symlink(self, filepath.Join(dir, "cleat"))
}

func newJob(name, confDir string, binDirs []string, ports portList, exempt []string) (job sandbox.Job, err error) {
	job = sandbox.Job{Ports: ports, BinDirs: binDirs}
	if name == "" {
		slices.Reverse(job.BinDirs)
		job.Network, err = conflist.Parse(fmt.Appendf(nil, builtInNetwork, cni.JSON(exempt)))
		return job, err
	}
	networks, problems := conflist.LoadDir(confDir)
	i := slices.IndexFunc(networks, func(network conflist.Network) bool { return network.Name == name })
	if i < 0 {
		err = fmt.Errorf("%s has no network %q; it has %q", confDir, name, networkNames(networks))
		for _, problem := range problems {
			err = fmt.Errorf("%w\nskipped %w", err, problem)
		}
		return job, err
	}
	job.Network = networks[i].List
	publishes := func(p conflist.Plugin) bool { return p.Capabilities["portMappings"] }
	if len(ports) > 0 && !slices.ContainsFunc(job.Network.Plugins, publishes) {
		return job, fmt.Errorf(`network %s cannot publish ports; give it a portmap plugin with "capabilities": {"portMappings": true}`,
			name)
	}
	return job, nil
}

// requireOwnPlugins refuses port ranges and allowed sources unless one of Cleat's plugins publishes the ports. Any
// other plugin would ignore them, and publish only the first port, or publish it to everybody.
func requireOwnPlugins(job sandbox.Job) error {
	if !slices.ContainsFunc(job.Ports, func(p sandbox.Port) bool { return p.HostPortEnd != 0 || p.AllowedSources != nil }) {
		return nil
	}
	for _, p := range job.Network.Plugins {
		if path, found := program.Find(p.Type, job.BinDirs...); found && p.Capabilities["portMappings"] &&
			(!delegate.IsCleat(path) || p.Type != "portmap" && p.Type != "cleat") {
			return fmt.Errorf("network %s publishes ports with %s; ranges and --allow-from need this release's portmap or cleat there",
				job.Network.Name, path)
		}
	}
	return nil
}

func networkNames(networks []conflist.Network) (names []string) {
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
	var addrErr error
	if cut = strings.LastIndexByte(host, ':'); cut >= 0 {
		var bound netip.AddrPort
		bound, addrErr = netip.ParseAddrPort(host[:cut] + ":1")
		port.HostIP, host = bound.Addr(), host[cut+1:]
	}
	first, last, hostOK := ledger.ParsePorts(host)
	innerFirst, innerLast, innerOK := ledger.ParsePorts(inner)
	if addrErr != nil || !hostOK || !innerOK || port.Protocol.Number() == 0 {
		return errors.New("write it like 8080:80, 53:53/udp or 127.0.0.1:8080:80, with ports from 1 to 65535, or ranges such as 9000-9099")
	} else if last-first != innerLast-innerFirst {
		return fmt.Errorf("%s and %s differ in length; give as many ports on each side", host, inner)
	}
	if port.HostPort, port.ContainerPort = first, innerFirst; last > first {
		port.HostPortEnd = last
	}
	*l = append(*l, port)
	return nil
}

// restrict sets the allowed sources of every port. It does not validate them, because the plugin does.
func (l *portList) restrict(sources []string) error {
	if len(*l) == 0 || len(sources) == 0 {
		return errors.New("--allow-from needs at least one network, and a port from --publish")
	}
	for i := range *l {
		(*l)[i].AllowedSources = sources
	}
	return nil
}
