package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/frontend/display"
	"github.com/cleatnet/cleat/internal/ledger"
)

func psCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ps",
		Short: "List the attachments on this host",
		Long: `List the attachments on this host: one for each container's interface on each network.

An attachment is alive, dead (its namespace has ended, and it will be reaped), broken (its link is
gone while its namespace lives) or unknown. --json gives the evidence.

A port is marked (local only) if the container's replies to other machines do not come back
through the host, and (unreachable) if the host has no route to the container.`,
		Args: cobra.NoArgs,
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) error {
		list, err := engine.ListAnswering()
		if err != nil {
			return err
		} else if *asJSON {
			return display.JSON(cmd.OutOrStdout(), list)
		}
		rows := [][]string{query.AttachmentColumns}
		for _, a := range list {
			if a.Record == nil {
				fmt.Fprintln(cmd.ErrOrStderr(), "cleat:", display.Escape(a.Evidence))
				continue
			}
			rows = append(rows, attachmentCells(a))
		}
		return display.Table(cmd.OutOrStdout(), rows)
	})
	return cmd
}

func attachmentCells(a attach.Summary) []string {
	return []string{
		display.ShortID(a.ContainerID), a.Pod.String(), a.Network, a.IfName, display.Join(a.Addresses), portsCell(a), display.Age(a.Created), string(a.State),
	}
}

// portsCell formats an attachment's ports for the table. A port that is published on all addresses of both IPv4 and
// IPv6 is shown once.
func portsCell(a attach.Summary) string {
	const shown = 8
	var ports []string
	marks := map[ledger.Span]string{}
	for _, one := range a.Unanswered {
		if marks[one.Port.Span()] = "(unreachable)"; one.Local {
			marks[one.Port.Span()] = "(local only)"
		}
	}
	for _, m := range a.Ports {
		port := fmt.Sprintf("%s/%s->%s", m.Span().Ports(), m.Protocol, m.ContainerPorts())
		if !m.HostIP.IsUnspecified() || marksDiffer(m, a.Ports, marks) {
			port = fmt.Sprintf("%s->%s", m, m.ContainerPorts())
		}
		if len(m.Sources) > 0 {
			port += "(restricted)"
		}
		if port += marks[m.Span()]; slices.Contains(ports, port) {
			continue
		} else if len(ports) == shown {
			return display.Join(append(ports, "..."))
		}
		ports = append(ports, port)
	}
	return display.Join(ports)
}

// marksDiffer reports whether the attachment also holds this port in the other address family, with a different mark.
func marksDiffer(m ledger.Mapping, held []ledger.Mapping, marks map[ledger.Span]string) bool {
	otherFamily := m.Span()
	otherFamily.HostIP = kernel.Pick(kernel.FamilyOf(m.HostIP), kernel.IPv6, kernel.IPv4).Any()
	return marks[otherFamily] != marks[m.Span()] &&
		slices.ContainsFunc(held, func(other ledger.Mapping) bool { return other.Span() == otherFamily })
}
