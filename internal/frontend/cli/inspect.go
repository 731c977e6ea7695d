package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

type inspected struct {
	attach.Item
	attach.Report
}

func inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect WHAT",
		Short: "Show every link, route, lease and rule that belongs to a container",
		Long: `Show every link, route, lease and rule that belongs to a container, and where the host now differs.

WHAT is the start of a container ID, a pod's NAME or NAMESPACE/NAME, an address, or a host port.
Containers that the reference plugins attached are found too.`,
		Example:           "  cleat inspect default/web-0\n  cleat inspect 10.89.0.2\n  cleat inspect 8080/tcp",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeItems,
	}
	setup, asJSON := setupFlags(cmd), jsonFlag(cmd)
	cmd.RunE = withEngine(func(cmd *cobra.Command, args []string, engine *attach.Engine) error {
		all, err := inspect(engine, setup(), args[0])
		if len(all) == 0 {
			return cmp.Or(err, fmt.Errorf("no container here has the ID, pod name, address or host port %q", args[0]))
		} else if *asJSON {
			return errors.Join(err, display.JSON(cmd.OutOrStdout(), all))
		}
		return errors.Join(err, printInspected(cmd.OutOrStdout(), all))
	})
	return cmd
}

// inspect reports on the containers that match what. It returns what it has found even together with an error.
func inspect(engine *attach.Engine, setup cniconf.Setup, what string) (all []inspected, _ error) {
	engine.Ledger.ReadOnly = true
	items, err := engine.Inventory(setup.Stores())
	if items = choose(what, items); len(items) == 0 {
		return nil, err
	}
	var records []*ledger.Record
	for _, item := range items {
		if item.Record != nil {
			records = append(records, item.Record)
		}
	}
	reports, _, inspectErr := engine.Inspect(records)
	policyDrift := engine.PolicyDrift()
	for _, item := range items {
		report := attach.Report{Things: item.Things}
		if item.Record != nil {
			report = reports[item.Record.Tag()]
			if policyDrift != "" && engine.Polices(item.Record) {
				report.Drift = append(report.Drift, policyDrift)
			}
		}
		all = append(all, inspected{item, report})
	}
	return all, errors.Join(err, inspectErr)
}

// choose returns all the items of each container that matches what. An ID prefix counts only if nothing else matches,
// because a port number can also be the start of an ID.
func choose(what string, items []attach.Item) []attach.Item {
	addr, _ := netip.ParseAddr(strings.Split(what, "/")[0])
	exactly := func(item attach.Item) bool {
		return slices.Contains([]string{item.ID, item.Pod.Name, item.Pod.String()}, what) ||
			slices.Contains(item.Addresses, addr) ||
			slices.ContainsFunc(item.Ports, func(m ledger.Mapping) bool { return namesPortOf(what, m) })
	}
	ids := map[string]bool{}
	for _, matches := range []func(attach.Item) bool{exactly, func(item attach.Item) bool {
		return strings.HasPrefix(item.ID, what)
	}} {
		for _, item := range items {
			if what != "" && matches(item) {
				ids[item.ID] = true
			}
		}
		if len(ids) > 0 {
			break
		}
	}
	return slices.DeleteFunc(items, func(item attach.Item) bool { return !ids[item.ID] })
}

// namesPortOf reports whether what is [HOST-IP:]PORT[/PROTOCOL] for one of a mapping's ports, or for a range of them.
func namesPortOf(what string, m ledger.Mapping) bool {
	host := strings.TrimSuffix(netip.AddrPortFrom(m.HostIP, 0).String(), "0")
	withoutProtocol := strings.TrimSuffix(strings.ToLower(what), "/"+string(m.Protocol))
	first, last, ok := ledger.ParsePorts(strings.TrimPrefix(withoutProtocol, host))
	return ok && m.HostPort <= first && last <= m.Span().Last
}

func printInspected(out io.Writer, all []inspected) error {
	for i, one := range all {
		if i > 0 {
			fmt.Fprintln(out)
		}
		fmt.Fprintf(out, "%s: %s\n", display.Escape(one.String()), display.Colour(out, string(one.State)))
		if one.Evidence != "" {
			fmt.Fprintf(out, "  %s\n", display.Escape(one.Evidence))
		}
		var rows [][]string
		for _, mapping := range one.Ports {
			text := fmt.Sprintf("%s -> %s", mapping, mapping.ContainerPorts())
			if len(mapping.Sources) > 0 {
				text += ", only from " + display.Join(mapping.Sources)
			}
			rows = append(rows, []string{"  port", "host", text})
		}
		for _, thing := range one.Report.Things {
			rows = append(rows, []string{"  " + thing.Kind, thing.Where, thing.Text})
		}
		for _, fault := range one.Drift {
			rows = append(rows, []string{"  DRIFT", "host", fault})
		}
		if err := display.Table(out, rows); err != nil {
			return err
		}
	}
	return nil
}

// completeItems offers the IDs of attached containers for shell completion, and for inspect also their pods' names.
func completeItems(cmd *cobra.Command, args []string, _ string) (ids []string, _ cobra.ShellCompDirective) {
	entries, _ := ledger.FromEnvironment().All()
	for _, entry := range entries {
		if record := entry.Record; record != nil && len(args) == 0 {
			ids = append(ids, display.ShortID(record.ContainerID))
			if record.Pod.Name != "" && cmd.Name() == "inspect" {
				ids = append(ids, display.Escape(record.Pod.String()))
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), cobra.ShellCompDirectiveNoFileComp
}
