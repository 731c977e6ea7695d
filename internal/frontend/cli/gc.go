package cli

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/reclaim"
	"github.com/cleatnet/cleat/internal/frontend/display"
)

// gcResult is what gc did with an item.
type gcResult struct {
	attach.Item
	// Action is removed, wouldRemove, kept or failed.
	Action string `json:"action"`
	Error  string `json:"error,omitempty"`
}

const removed, wouldRemove, kept, failed = "removed", "would remove", "kept", "failed"

func gcCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Remove what dead containers have left behind",
		Long: `Remove the attachments of containers that are provably dead, and the rules, leases and devices
that the reference plugins left for containers that are gone.

Anything that cannot be proved dead is listed as kept. If you know that its container is gone,
remove it with --force.`,
		Example: "  cleat gc --dry-run\n  cleat gc --force 3f2a9c1b7d04",
		Args:    cobra.NoArgs,
	}
	setup, dryRun, asJSON := setupFlags(cmd), dryRunFlag(cmd), jsonFlag(cmd)
	force := cmd.Flags().String("force", "",
		"remove only what belongs to this `ID` or unique ID prefix, without proof that it is dead")
	_ = cmd.RegisterFlagCompletionFunc("force", completeItems)
	cmd.RunE = withEngine(func(cmd *cobra.Command, _ []string, engine *attach.Engine) error {
		engine.Ledger.ReadOnly = *dryRun
		forcing := cmd.Flags().Changed("force")
		var results []gcResult
		choose := func(items []attach.Item) (chosen []attach.Item, err error) {
			if forcing {
				if items, err = itemsOf(*force, items); err != nil {
					return nil, err
				}
			}
			results = []gcResult{}
			for _, item := range items {
				if item.State == reclaim.Dead || forcing {
					chosen, results = append(chosen, item), append(results, gcResult{Item: item, Action: wouldRemove})
				} else if item.State != reclaim.Alive {
					results = append(results, gcResult{Item: item, Action: kept})
				}
			}
			return chosen, nil
		}
		var err error
		if *dryRun {
			items, lookErr := engine.Inventory(setup().Stores())
			if err = lookErr; err == nil || len(items) > 0 {
				_, err = choose(items)
				err = errors.Join(lookErr, err)
			}
		} else {
			var failure func(attach.Item) error
			failure, err = engine.Collect(setup().Stores(), forcing, choose)
			err = errors.Join(err, noteOutcomes(results, failure))
		}
		if results == nil {
			return err
		}
		if *asJSON {
			return errors.Join(err, display.JSON(cmd.OutOrStdout(), results))
		}
		return errors.Join(err, printGCResults(cmd.OutOrStdout(), results))
	})
	return cmd
}

// noteOutcomes sets the action of each item that was to be removed to removed or failed. It returns the failures.
func noteOutcomes(results []gcResult, failure func(attach.Item) error) (err error) {
	for i, d := range results {
		if d.Action != wouldRemove {
			continue
		} else if removeErr := failure(d.Item); removeErr != nil {
			results[i].Action, results[i].Error = failed, removeErr.Error()
			err = errors.Join(err, fmt.Errorf("%s: %w", d.Item, removeErr))
		} else {
			results[i].Action = removed
		}
	}
	return err
}

// itemsOf returns the items of the one ID that starts with prefix.
func itemsOf(prefix string, items []attach.Item) ([]attach.Item, error) {
	var ids []string
	for _, item := range items {
		if prefix != "" && strings.HasPrefix(item.ID, prefix) && !slices.Contains(ids, item.ID) {
			ids = append(ids, item.ID)
		}
	}
	switch {
	case slices.Contains(ids, prefix):
		ids = []string{prefix}
	case len(ids) == 0:
		return nil, fmt.Errorf("nothing here has the ID %q; `cleat gc --dry-run` and `cleat inspect` show IDs", prefix)
	case len(ids) > 1:
		return nil, fmt.Errorf("%q is the start of several IDs (%s); give more of it", prefix, strings.Join(ids[:2], ", "))
	}
	items = slices.DeleteFunc(items, func(item attach.Item) bool { return item.ID != ids[0] })
	if len(prefix) < len(display.ShortID(ids[0])) &&
		slices.ContainsFunc(items, func(item attach.Item) bool { return item.State == reclaim.Alive }) {
		return nil, fmt.Errorf("container %s is alive; to cut it off all the same, give that whole ID", display.ShortID(ids[0]))
	}
	return items, nil
}

func printGCResults(out io.Writer, results []gcResult) error {
	if len(results) == 0 {
		fmt.Fprintln(out, "Nothing to remove.")
		return nil
	}
	// All items of one container share a row, which shows the evidence for the first of them.
	type row struct{ action, id, network string }
	groups := map[row][]gcResult{}
	var order []row
	for _, d := range results {
		key := row{d.Action, d.ID, d.Network}
		if groups[key] == nil {
			order = append(order, key)
		}
		groups[key] = append(groups[key], d)
	}
	slices.SortStableFunc(order, func(a, b row) int { return strings.Compare(a.id, b.id) })
	rows := [][]string{{"ACTION", "ID", "NETWORK", "ADDRESSES", "WHAT", "EVIDENCE"}}
	for _, key := range order {
		var kinds []string
		var addresses []netip.Addr
		for _, d := range groups[key] {
			kinds, addresses = append(kinds, d.Kind), append(addresses, d.Addresses...)
		}
		slices.Sort(kinds)
		slices.SortFunc(addresses, netip.Addr.Compare)
		rows = append(rows, []string{
			key.action, display.ShortID(key.id), key.network, display.Join(slices.Compact(addresses)),
			strings.Join(slices.Compact(kinds), ", "), groups[key][0].Evidence,
		})
	}
	err := display.Table(out, rows)
	if slices.ContainsFunc(results, func(d gcResult) bool { return d.Action == kept }) {
		fmt.Fprintln(out, "\nWhat is kept could not be proved dead. If you know that a container is gone, run: cleat gc --force ID")
	}
	return err
}

func reaperCommand() *cobra.Command {
	const on, reportOnly = "on", "report-only"
	cmd := &cobra.Command{
		Use:   "reaper [on|report-only]",
		Short: "Show or set whether Cleat cleans up after dead containers by itself",
		Long: `Show or set the reaper's mode. The mode applies to the whole host, and survives a reboot.

With report-only, Cleat removes nothing on its own evidence, and logs what it would have removed as
would-reap in "cleat events". A dead container then keeps its address and ports until a DEL, a
runtime's GC list or "cleat gc" removes them.`,
		ValidArgs: []string{on, reportOnly},
		Args:      cobra.MatchAll(cobra.MaximumNArgs(1), cobra.OnlyValidArgs),
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = withEngine(func(cmd *cobra.Command, args []string, engine *attach.Engine) error {
		if len(args) > 0 {
			if err := engine.Ledger.SetReportOnly(args[0] == reportOnly); err != nil {
				return err
			}
		}
		mode := on
		if engine.Ledger.ReportOnly() {
			mode = reportOnly
		}
		if *asJSON {
			return display.JSON(cmd.OutOrStdout(), map[string]string{"mode": mode})
		}
		fmt.Fprintln(cmd.OutOrStdout(), mode)
		return nil
	})
	return cmd
}
