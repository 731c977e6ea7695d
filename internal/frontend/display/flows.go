package display

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi"
	"github.com/cleatnet/cleat/internal/base/ipproto"
)

// FlowFlags declares the flags that filter flows. The returned function checks them. It puts a name that has no namespace into
// the given one, if that is not empty.
func FlowFlags(cmd *cobra.Command) func(namespace string) (agentapi.FlowFilter, error) {
	var f agentapi.FlowFilter
	flags := cmd.Flags()
	flags.StringVar(&f.From, "from", "", "only this `client`: the start of a pod's [NAMESPACE/]NAME, an address or a network")
	flags.StringVar(&f.To, "to", "", "only this `server`, which can also be a Service")
	flags.StringVar(&f.Either, "pod", "", "only connections with this `end`, as the client or the server")
	flags.StringVar(&f.Verdict, "verdict", "", "only connections that were `allowed|denied`")
	flags.StringVar(&f.Protocol, "protocol", "", "only this `protocol`: tcp, udp, sctp, icmp or a number")
	flags.Uint16Var(&f.Port, "port", 0, "only this `port` of the server or its Service")
	flags.DurationVar(&f.Within, "since", 0, "only what was seen within this `duration`, such as 5m")
	_ = cmd.RegisterFlagCompletionFunc("verdict", cobra.FixedCompletions([]string{"allowed", "denied"}, cobra.ShellCompDirectiveNoFileComp))
	return func(namespace string) (agentapi.FlowFilter, error) {
		filter := f
		filter.Verdict, filter.Protocol = strings.ToLower(f.Verdict), strings.ToLower(f.Protocol)
		number, notNumber := strconv.ParseUint(f.Protocol, 10, 8)
		switch {
		case !slices.Contains([]string{"", "allowed", "denied"}, filter.Verdict):
			return f, fmt.Errorf("--verdict %.40q: write allowed or denied", f.Verdict)
		case !slices.Contains([]string{"", "tcp", "udp", "sctp", "icmp"}, filter.Protocol) && notNumber != nil:
			return f, fmt.Errorf("--protocol %.40q: write tcp, udp, sctp, icmp or a number", f.Protocol)
		case f.Within < 0:
			return f, errors.New("--since: write a duration that is not negative")
		}
		// A record has a protocol's name if there is one.
		if notNumber == nil && ipproto.IsICMP(uint8(number)) {
			filter.Protocol = string(ipproto.ICMP)
		} else if notNumber == nil {
			filter.Protocol = string(ipproto.Of(uint8(number)))
		}
		for _, end := range []*string{&filter.From, &filter.To, &filter.Either} {
			// kubectl and explain write the kind first.
			if kind, name, _ := strings.Cut(*end, "/"); name != "" && slices.Contains([]string{"po", "pod", "pods", "svc", "service"}, kind) {
				*end = name
			}
			if _, notAddress := netip.ParseAddr(*end); *end != "" && notAddress != nil && !strings.Contains(*end, "/") && namespace != "" {
				*end = namespace + "/" + *end
			}
		}
		return filter, nil
	}
}

// Bytes writes a size with its unit.
func Bytes(size uint64) string {
	value, units := float64(size), "kMGTPE"
	if size < 1000 {
		return fmt.Sprint(size, "B")
	}
	for value /= 1000; value >= 999.95; value /= 1000 {
		units = units[1:]
	}
	return fmt.Sprintf("%.1f%cB", value, units[0])
}

// EndName names an end as briefly as it can.
func EndName(end agentapi.End) string { return cmp.Or(end.Pod, end.Name, end.Address.String()) }

func via(r agentapi.FlowRecord) string {
	if r.Service == "" && r.Dialled.IsValid() {
		return r.Dialled.String()
	}
	return r.Service
}

func verdictOf(r agentapi.FlowRecord) string {
	if r.Audit {
		return "audit"
	}
	return verdictWord(r.Allowed)
}

// Decision says which rules have decided about a flow.
func Decision(r agentapi.FlowRecord) string {
	var parts []string
	for i, decider := range []agentapi.Decider{r.Egress, r.Ingress} {
		direction := []string{"egress", "ingress"}[i]
		switch denies := r.Reason == direction; {
		case r.Reason != "" && !denies:
		case decider.Policy != "":
			parts = append(parts, fmt.Sprintf("%s rule %d of %s", direction, decider.Rule, decider.Policy))
		case denies && len(decider.Isolating) > 0:
			parts = append(parts, fmt.Sprintf("no %s rule of %s", direction, strings.Join(decider.Isolating, ", ")))
		}
	}
	if r.HostEndpoint != "" {
		parts = append(parts, "at HostEndpoint "+r.HostEndpoint)
	}
	return cmp.Or(strings.Join(parts, "; "), r.Reason)
}

// Flows prints totals as a table. A wide one also has the addresses and the nodes.
func Flows(out io.Writer, records []agentapi.FlowRecord, wide bool) error {
	rows := [][]string{{"LAST", "FROM", "TO", "PORT", "VIA", "COUNT", "OPEN", "SENT", "RECEIVED", "NODE", "VERDICT", "DECIDED BY"}}
	for _, r := range records {
		from, to := EndName(r.From), EndName(r.To)
		if wide {
			from, to = r.From.String(), r.To.String()
		}
		rows = append(rows, []string{
			Age(r.Time), from, to, Port(r.Flow), via(r), fmt.Sprint(r.Connections), fmt.Sprint(r.Open), Bytes(r.Sent), Bytes(r.Received),
			r.Node, verdictOf(r), Decision(r),
		})
	}
	for i := 0; i < len(rows) && !wide; i++ {
		rows[i] = slices.Delete(rows[i], 9, 10)
	}
	return Table(out, rows)
}

// FlowLine prints the start or the end of one connection.
func FlowLine(out io.Writer, r agentapi.FlowRecord) error {
	word, text := verdictOf(r), DescribeFlow(r.Flow)
	if via(r) != "" {
		text += " via " + via(r)
	}
	if r.Event == "end" {
		word, text = "ended", fmt.Sprintf("%s: sent %s, received %s", text, Bytes(r.Sent), Bytes(r.Received))
	} else if decision := Decision(r); decision != "" {
		text += ": " + decision
	}
	_, err := fmt.Fprintf(out, "%s  %s%*s  %s\n", r.Time.Local().Format(time.DateTime), Colour(out, word), len("allowed")-len(word), "", Escape(text))
	return err
}

// Coverage says for how long flows were recorded, and what is missing from them.
func Coverage(flows agentapi.Flows) string {
	text := fmt.Sprintf("Recorded for %s, since %s.", time.Since(flows.Since).Round(time.Second), flows.Since.Local().Format(time.DateTime))
	if flows.Lost > 0 {
		text += fmt.Sprintf(" %s came too fast to be recorded.", Count(flows.Lost, "connection event"))
	}
	if flows.Unlogged > 0 {
		text += fmt.Sprintf(" The kernel's log has left out %s.", Count(flows.Unlogged, "denied packet"))
	}
	if flows.Lost+flows.Unlogged == 0 {
		text += " Nothing was missed."
	}
	return text
}
