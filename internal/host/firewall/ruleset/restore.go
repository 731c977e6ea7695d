package ruleset

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// Drift names one thing in which the tables differ from the last that an agent wrote, if there is any.
func Drift(book *ledger.Ledger) (string, error) { return examine(book, false) }

// Restore puts back the last tables that an agent wrote, and returns the drift that it has repaired.
func Restore(book *ledger.Ledger) (string, error) { return examine(book, true) }

// ErrNoJournal means that the tables cannot be put back.
var ErrNoJournal = errors.New("its last rules are not known")

// verifiedCache has the generation of nftables at which the tables were last found right.
const verifiedCache = "policy-verified"

func examine(book *ledger.Ledger, repair bool) (drift string, _ error) {
	if repair {
		DiscardStale(book)
	}
	if !book.Policed() {
		return "", Stray(book)
	}
	lock, err := book.LockPolicy()
	if err != nil {
		return "", err
	}
	defer lock.Release()
	var t Tables
	defer t.Close()
	generation, err := t.conn.Generation()
	if verified := uint32(0); err != nil || book.LoadCache(verifiedCache, &verified) && verified == generation {
		return "", err
	}
	last, err := readJournal(book.PolicyJournal())
	if errors.Is(err, errOtherHost) {
		return "", nil
	} else if err != nil {
		return "", t.requireRules(err)
	}
	switch drift, err = last.difference(&t.conn); {
	case err != nil:
		return "", fmt.Errorf("read the tables of NetworkPolicy: %w", err)
	case drift == "":
		book.StoreCache(verifiedCache, generation)
	case last.superseded(&t.conn):
		if repair {
			return "", os.Remove(book.PolicyJournal())
		}
		return "", nil
	case repair:
		if err := t.Write(last.whole()); err != nil {
			return "", fmt.Errorf("NetworkPolicy is not in force, as %s: %w", drift, err)
		}
	}
	return drift, nil
}

// DiscardStale removes a journal that has outlived both the tables and the host's mode, since something else has turned policy off.
func DiscardStale(book *ledger.Ledger) {
	if !book.PolicedByJournalAlone() {
		return
	}
	var conn nft.Conn
	defer conn.Close()
	if chains, err := conn.Chains(nft.Policy); err == nil && len(chains) == 0 {
		_ = os.Remove(book.PolicyJournal()) // One that stays only keeps policy on.
	}
}

// ErrStray means that tables filter on a host whose policy is off.
var ErrStray = fmt.Errorf("NetworkPolicy is off here, yet nftables table %s filters by old rules, as after a saved ruleset is loaded; "+
	"run cleatd with --network-policy=false to remove it, or with --network-policy to keep it current", nft.Policy)

// Stray returns ErrStray if policy is off and its table exists. If the kernel cannot be asked, that counts as no table.
func Stray(book *ledger.Ledger) error {
	if book.Policed() || !kernel.ModuleLoaded("nf_tables") {
		return nil
	}
	var conn nft.Conn
	defer conn.Close()
	// An agent may have turned policy on meanwhile.
	if chains, _ := conn.Chains(nft.Policy); len(chains) > 0 && !book.Policed() {
		return ErrStray
	}
	return nil
}

// requireRules checks that the table has any rule, which is all that can be checked without a journal.
func (t *Tables) requireRules(journalErr error) error {
	chains, err := t.conn.Chains(nft.Policy)
	if err != nil {
		return err
	}
	for _, chain := range chains {
		if len(chain.Verdicts) > 0 {
			return nil
		}
	}
	return fmt.Errorf("NetworkPolicy is not in force, and %w (%w); see that cleatd is running and ready", ErrNoJournal, journalErr)
}

// Remove ends the enforcement of NetworkPolicy, and lets pods start without it.
func Remove(book *ledger.Ledger) error {
	lock, err := book.LockPolicy()
	if err != nil {
		return err
	}
	defer lock.Release()
	if err := os.Remove(book.PolicyJournal()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.RemoveAll(book.PolicyLookups()); err != nil {
		return err
	}
	var conn nft.Conn
	defer conn.Close()
	present, err := conn.Peek()
	for _, id := range []nft.TableID{nft.Policy, nft.BridgePolicy, nft.Handover} {
		if err == nil && present.Tables[id] != nil {
			err = conn.DeleteTable(id)
		}
	}
	return errors.Join(err, book.SetPolicyMode(nil))
}
