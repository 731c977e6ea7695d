package iptables

import "strconv"

// proxyCanary is the chain whose absence makes kube-proxy write all its rules again.
const proxyCanary = "KUBE-PROXY-CANARY"

// Revive puts back the chains, rules and policies that a flush has taken since before, each where it was.
func (t Tool) Revive(before Saved) (err error) {
	// Their owners may be putting them back too.
	for range 3 {
		var now Saved
		if now, err = t.Save(); err != nil {
			return err
		}
		if script := revival(before, now); len(script) == 0 {
			return nil
		} else if err = t.Restore(script); err == nil {
			return nil
		}
	}
	return err
}

func revival(before, now Saved) Script {
	script := Script{}
	for table, chains := range before {
		for name, chain := range chains {
			switch left := now[table][name]; {
			case name == proxyCanary:
			case chain.Policy == "-" && left == nil:
				script.Add(table, "-N", name)
			case chain.Policy != "-" && (left == nil || left.Policy != chain.Policy):
				script.Add(table, "-P", name, chain.Policy)
			}
		}
		for name, chain := range chains {
			present, length := map[Line]int{}, 0
			if left := now[table][name]; left != nil {
				for _, line := range left.Rules {
					present[line]++
				}
				length = len(left.Rules)
			}
			for i, line := range chain.Rules {
				if present[line]--; present[line] >= 0 {
					continue
				} else if length++; i < length-1 {
					script.Add(table, "-I", name, strconv.Itoa(i+1), line.Text)
				} else {
					script.Add(table, "-A", name, line.Text)
				}
			}
		}
	}
	return script
}
