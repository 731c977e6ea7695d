package display

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
)

func parsePort(text string) (ipproto.Name, uint16, error) {
	digits, name, _ := strings.Cut(text, "/")
	port, err := strconv.ParseUint(digits, 10, 16)
	protocol := ipproto.Name(strings.ToLower(cmp.Or(name, "tcp")))
	if err != nil || port == 0 || protocol.Number() == 0 {
		return "", 0, fmt.Errorf("%.40q is not a port from 1 to 65535, with /tcp, /udp or /sctp if any", text)
	}
	return protocol, uint16(port), nil
}

// parseService reads PORT[/PROTO], icmp[/TYPE[/CODE]] or ip/NUMBER into a question.
func parseService(text string, q *agentapi.Question) (err error) {
	words := strings.Split(strings.ToLower(text), "/")
	if words[0] != "icmp" && words[0] != "ip" {
		q.Protocol, q.Port, err = parsePort(text)
		return err
	}
	var numbers []uint8
	for _, word := range words[1:] {
		number, parseErr := strconv.ParseUint(word, 10, 8)
		numbers, err = append(numbers, uint8(number)), cmp.Or(err, parseErr)
	}
	switch {
	case words[0] == "icmp" && (err != nil || len(numbers) > 2):
		return fmt.Errorf("%.40q is not icmp, icmp/TYPE or icmp/TYPE/CODE, with numbers up to 255", text)
	case words[0] == "icmp":
		if q.Protocol = "icmp"; len(numbers) > 0 {
			q.ICMPType, q.ICMPCode = &numbers[0], append(numbers, 0)[1]
		}
	case err != nil || len(numbers) != 1 || numbers[0] == 0:
		return fmt.Errorf("%.40q is not ip/NUMBER, with a protocol's number from 1 to 255", text)
	case ipproto.Of(numbers[0]).Number() != 0 || ipproto.IsICMP(numbers[0]):
		return fmt.Errorf("%.40q says too little; write PORT/tcp, PORT/udp, PORT/sctp or icmp", text)
	default:
		q.Protocol = ipproto.Of(numbers[0])
	}
	return nil
}

func verdictWord(allowed bool) string {
	if allowed {
		return "allowed"
	}
	return "denied"
}

// DescribeFlow names a connection's ends and its port.
func DescribeFlow(flow agentapi.Flow) string {
	return fmt.Sprintf("%s -> %s %s", flow.From, flow.To, Port(flow))
}

// Port names a connection's port or ICMP message, and any secondary network.
func Port(flow agentapi.Flow) string {
	text := strings.TrimPrefix(fmt.Sprintf("%d/%s", flow.Port, flow.Protocol), "0/")
	if flow.Protocol == "icmp" {
		text += fmt.Sprintf("/%d/%d", flow.ICMPType, flow.ICMPCode)
	}
	if flow.Network != "" {
		text += " on " + flow.Network
	}
	return text
}

// ExplainCommand returns a program's command explain, without its RunE. Its arguments and flags go into a question.
func ExplainCommand(program string, question *agentapi.Question) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain FROM TO PORT[/PROTO]",
		Short: "Say whether NetworkPolicy allows a connection, and why",
		Long: `Say whether NetworkPolicy allows a connection, with the policy and the rule that decide it on each side.

FROM and TO are NAMESPACE/POD, a pod in the namespace "default", or an address, on any node. TO can
also be a Service: its address, svc/[NAMESPACE/]NAME, or its name in DNS. Each endpoint then gets its own
answer, as it does for a node port or a host port. Any other name with a dot is a DNS name, and each
address that FROM has under it gets its own answer. It exits with 1 if any answer is denied or unknown.

In place of a port, icmp asks about a ping, icmp/TYPE[/CODE] about another message, and ip/NUMBER about
another protocol.`,
		Example: fmt.Sprintf(`  %[1]s explain shop/web shop/db 5432
  %[1]s explain shop/web svc/shop/db 5432
  %[1]s explain shop/web 192.0.2.53 53/udp
  %[1]s explain shop/web api.example.com 443`, program),
	}
	cmd.Flags().StringVar(&question.Network, "network", "", "ask about the secondary network `[NAMESPACE/]NAME`, and its MultiNetworkPolicies")
	cmd.Flags().Uint16Var(&question.SourcePort, "source-port", 0, "the client's `port`, for Calico's rules (default: 50000)")
	cmd.Args = func(cmd *cobra.Command, args []string) (err error) {
		if err = cobra.ExactArgs(3)(cmd, args); err == nil {
			question.From, question.To = args[0], args[1]
			err = parseService(args[2], question)
		}
		return err
	}
	return cmd
}

// Explanations prints the answers to a question.
func Explanations(out io.Writer, all []agentapi.Explanation) {
	for _, e := range all {
		verdict := verdictWord(e.Allowed)
		if e.Doubt != "" {
			verdict = "unknown"
		}
		fmt.Fprintf(out, "%s: %s\n", Colour(out, verdict), Escape(DescribeFlow(e.Flow)))
		if e.Masqueraded.IsValid() {
			e.Via += ", with the source " + e.Masqueraded.String()
		}
		if e.Via != "" {
			fmt.Fprintf(out, "  via      %s\n", Escape(e.Via))
		}
		printRuling(out, "egress", e.Egress)
		for _, host := range e.Hosts {
			where := fmt.Sprintf("%s of node %s", host.Direction, host.Node)
			if host.HostEndpoint != "" {
				where += fmt.Sprintf(", HostEndpoint %s, stage %s", host.HostEndpoint, host.Stage)
			}
			host.Reason = where + ": " + host.Reason
			printRuling(out, "node", host.Ruling)
		}
		printRuling(out, "ingress", e.Ingress)
		if e.Doubt != "" {
			fmt.Fprintf(out,
				"  If that is a Service's address or port, its endpoints decide instead. This node could not %s.\n",
				Escape(e.Doubt))
		}
		if e.Note != "" {
			fmt.Fprintf(out, "  %s\n", Escape(e.Note))
		}
		if e.Audit && verdict == "denied" {
			fmt.Fprintln(out, "  This node is in audit mode, and lets it through.")
		}
	}
	if len(all) > 0 && all[0].Contact != nil && all[0].Contact.Lost != "" {
		fmt.Fprintf(out, "This node enforces that, but its policies may be out of date: %s.\n",
			Escape(all[0].Contact.String()))
	}
}

func printRuling(out io.Writer, label string, ruling agentapi.Ruling) {
	fmt.Fprintf(out, "  %-7s  %-7s  %s\n", label, verdictWord(ruling.Allowed), Escape(ruling.Reason))
	if trial := ruling.Trial; trial != nil {
		fmt.Fprintf(out, "           With the policies on trial it would be %s: %s\n",
			verdictWord(trial.Allowed), Escape(trial.Reason))
	}
}
