package ruleset

import (
	"fmt"
	"maps"
	"slices"

	"github.com/google/nftables/expr"

	"github.com/cleatnet/cleat/internal/host/firewall/model"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
)

// state is what the tables hold after some changes.
type state struct {
	sets     map[Name]Set
	chains   map[Name]Chain
	elements map[Name]map[Key]Element
}

func newState() *state {
	return &state{map[Name]Set{}, map[Name]Chain{}, map[Name]map[Key]Element{}}
}

// apply follows the order in which the kernel is given a change.
func (s *state) apply(change Change) error {
	for _, set := range change.AddSets {
		s.sets[set.Name], s.elements[set.Name] = set, map[Key]Element{}
	}
	for _, chain := range change.AddChains {
		s.chains[chain.Name] = chain
	}
	for _, name := range change.EmptySets {
		clear(s.elements[name])
	}
	for _, element := range change.RemoveElements {
		delete(s.elements[element.Set], element.Key)
	}
	for _, element := range change.AddElements {
		if s.elements[element.Set] == nil {
			return fmt.Errorf("an element is for the missing set %s", element.Set.Text)
		}
		s.elements[element.Set][element.Key] = element
	}
	for _, name := range change.RemoveChains {
		delete(s.chains, name)
	}
	for _, name := range change.RemoveSets {
		delete(s.sets, name)
		delete(s.elements, name)
	}
	return nil
}

// whole returns the change that loads it all.
func (s *state) whole() Change {
	change := Change{Replace: true, AddSets: slices.Collect(maps.Values(s.sets)), AddChains: slices.Collect(maps.Values(s.chains))}
	for _, elements := range s.elements {
		change.AddElements = slices.AppendSeq(change.AddElements, maps.Values(elements))
	}
	return change
}

// difference names one thing in which the kernel differs, if there is any. It compares each rule's verdict, and not its matches.
func (s *state) difference(conn *nft.Conn) (string, error) {
	unexpected := map[bool]map[string]*nft.ChainOutline{}
	for name, chain := range s.chains {
		id := idOf(name.Bridge)
		if unexpected[name.Bridge] == nil {
			found, err := conn.Chains(id)
			if unexpected[name.Bridge] = found; err != nil || len(found) == 0 {
				return fmt.Sprintf("nftables table %s is missing", id), err
			}
		}
		found := unexpected[name.Bridge][name.Text]
		if found == nil || found.Hooked != (chain.Hook != nil) || found.PolicyDrop ||
			!slices.Equal(found.Verdicts, chain.Rules.verdicts()) {
			return fmt.Sprintf("the rules of nftables table %s have been changed or flushed", id), nil
		}
		delete(unexpected[name.Bridge], name.Text)
	}
	for bridge, chains := range unexpected {
		for name := range chains {
			return fmt.Sprintf("nftables table %s has the unexpected chain %.80q", idOf(bridge), name), nil
		}
	}
	for name, set := range s.sets {
		if set.Timeout != 0 {
			continue
		}
		found, err := conn.Elements(idOf(name.Bridge), name.Text)
		if err != nil || !sameElements(s.elements[name], found) {
			return fmt.Sprintf("the set %s of nftables table %s has been changed or flushed", name.Text, idOf(name.Bridge)), err
		}
	}
	return "", nil
}

// superseded reports whether a release that keeps no journal has written the tables since. Such a release has other base
// chains, so some are missing and some are new. A flush or a stray rule causes only one of the two.
func (s *state) superseded(conn *nft.Conn) bool {
	found, _ := conn.Chains(nft.Policy)
	var lacks, adds bool
	for name, chain := range s.chains {
		lacks = lacks || !name.Bridge && chain.Hook != nil && found[name.Text] == nil
	}
	for name, chain := range found {
		_, known := s.chains[Name{Text: name}]
		adds = adds || chain.Hooked && !known
	}
	return lacks && adds
}

func sameElements(wanted map[Key]Element, found []nft.SetElement) bool {
	missing := make(map[nft.SetElement]bool, len(wanted))
	for _, element := range wanted {
		if missing[nft.SetElement{Key: string(element.Key), Chain: element.Chain}] = true; element.End != "" {
			missing[nft.SetElement{Key: string(element.End), End: true}] = true
		}
	}
	for _, element := range found {
		// nft itself begins an interval set with the end of nothing, at address zero.
		if !missing[element] && !element.End {
			return false
		}
		delete(missing, element)
	}
	return len(missing) == 0
}

// verdicts returns each rule's, in the words of model.Rule.
func (r Rules) verdicts() []string {
	words := map[expr.VerdictKind]string{expr.VerdictAccept: model.Accept,
		expr.VerdictDrop: model.Drop, expr.VerdictReturn: model.Return}
	all := make([]string, len(r))
	for i, rule := range r {
		if verdict, ok := rule[len(rule)-1].(*expr.Verdict); ok {
			all[i] = verdict.Chain + words[verdict.Kind]
		}
	}
	return all
}
