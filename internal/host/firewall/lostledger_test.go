package firewall

import (
	"errors"
	"net/netip"
	"os"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// livingOwners says that every attachment is alive, and runs asked whenever the firewall asks.
type livingOwners struct {
	asked      func()
	needImport bool
}

func (o *livingOwners) Presence(*ledger.Record) Presence              { o.asked(); return Here }
func (o *livingOwners) NeedImport()                                   { o.needImport = true }
func (*livingOwners) ReferencePublishesOn(string) bool                { return false }
func (*livingOwners) Report(ledger.EventKind, *ledger.Record, string) {}

// withMasquerade runs test in a throw-away host that masquerades one recorded attachment.
func withMasquerade(t *testing.T, test func(*Firewall, *livingOwners, *ledger.Record) error) {
	part := ledger.Firewall{Driver: ledger.NFT, Masquerade: []netip.Prefix{netip.MustParsePrefix("10.89.0.2/24")}}
	record := &ledger.Record{Key: ledger.Key{ContainerID: "c1"}, Steps: []ledger.Step{{Done: true, Parts: ledger.Parts{Firewall: &part}}}}
	nettest.NewHost(t, "").Must(func() error {
		owners := new(livingOwners)
		f := &Firewall{Ledger: &ledger.Ledger{StateDir: "/var/lib/cni/cleat", RunDir: "/run/cleat"}, Owners: owners}
		defer f.Close()
		if err := errors.Join(f.Ledger.Save(record), f.VerifyClaims(nil)); err != nil {
			return err
		}
		if _, err := f.Ensure(record, part, nil); err != nil {
			return err
		}
		return test(f, owners, record)
	})
}

func TestLedgerDeletedDuringARebuild(t *testing.T) {
	withMasquerade(t, func(f *Firewall, owners *livingOwners, record *ledger.Record) error {
		owners.asked = func() { _ = os.RemoveAll(f.Ledger.StateDir) }
		if err := f.Rebuild(); err != nil {
			return err
		}
		byTag, verified, err := f.ByTag()
		if verified || !owners.needImport {
			t.Errorf("verified is %t and needImport %t, so no import would put the claims back", verified, owners.needImport)
		}
		if tagged := byTag[record.Tag()]; tagged == nil || len(tagged.Ruled) != 1 {
			t.Errorf("the running container has lost its masquerade: %+v", tagged)
		}
		return err
	})
}

func TestClaimsOfALockedAttachmentWaitForTheNextImport(t *testing.T) {
	withMasquerade(t, func(f *Firewall, _ *livingOwners, record *ledger.Record) error {
		err := os.RemoveAll(f.Ledger.StateDir)
		for _, locked := range []bool{true, false} {
			err = errors.Join(err, f.VerifyClaims([]LiveAttachment{{Tag: record.Tag(), Record: record, Running: true, Locked: locked}}))
			holders, _ := f.Ledger.Holders(ledger.Masqueraded.Claim(netip.MustParseAddr("10.89.0.2")))
			if verified := f.Ledger.ClaimsStamp().Verified(); verified == locked || (len(holders) == 0) != locked {
				t.Errorf("locked is %t, verified is %t, and the claim's holders are %v", locked, verified, holders)
			}
		}
		return err
	})
}

// A flush can take the rules of one family, or of one chain, and leave the others.
func TestPortsComeBackAfterAPartialFlushUnlessTheyHavePassedOn(t *testing.T) {
	book := &ledger.Ledger{StateDir: t.TempDir(), RunDir: t.TempDir()}
	addr := netip.MustParseAddr("10.89.0.2")
	kept := ledger.Mapping{Protocol: ledger.TCP, HostIP: netip.IPv4Unspecified(), HostPort: 80}
	passed := ledger.Mapping{Protocol: ledger.TCP, HostIP: netip.IPv4Unspecified(), HostPort: 81}
	record := &ledger.Record{Steps: []ledger.Step{{Done: true, Parts: ledger.Parts{Firewall: &ledger.Firewall{
		Masquerade: []netip.Prefix{netip.PrefixFrom(addr, 24)}, Ports: &ledger.Ports{Mappings: []ledger.Mapping{kept, passed}},
	}}}}}
	book.NoteYielded(record.Tag(), []ledger.Claim{passed.Claim()})

	f := &Firewall{Ledger: book}
	ruled := Tagged{Ruled: []ledger.Claim{ledger.Masqueraded.Claim(addr)}}
	if err := f.VerifyClaims([]LiveAttachment{{Tag: record.Tag(), Tagged: ruled, Record: record, Running: true}}); err != nil {
		t.Fatal(err)
	}
	if held, err := f.Held(record); err != nil || len(held) != 1 || held[0].HostPort != kept.HostPort {
		t.Errorf("it holds %v (%v), want only %v", held, err, kept)
	}
}

// The first import takes the claims from the attachment's rules, so only the count is still missing at the second.
func TestALockedAttachmentIsCountedForLocalnetByTheNextImport(t *testing.T) {
	book := &ledger.Ledger{StateDir: t.TempDir(), RunDir: t.TempDir()}
	mapping := ledger.Mapping{Protocol: ledger.TCP, HostIP: netip.IPv4Unspecified(), HostPort: 80}
	record := &ledger.Record{Steps: []ledger.Step{{Done: true, Parts: ledger.Parts{Firewall: &ledger.Firewall{
		Ports: &ledger.Ports{Mappings: []ledger.Mapping{mapping}, Localnet: "absent0"},
	}}}}}
	f, claims := &Firewall{Ledger: book}, []ledger.Claim{mapping.Claim()}
	if err := errors.Join(
		f.VerifyClaims([]LiveAttachment{{Tag: record.Tag(), Tagged: Tagged{Ruled: claims}, Record: record, Running: true, Locked: true}}),
		f.VerifyClaims([]LiveAttachment{{Tag: record.Tag(), Tagged: Tagged{Claims: claims}, Record: record, Running: true}}),
	); err != nil {
		t.Fatal(err)
	}
	if !book.Localnet("absent0").Has(record.Tag()) {
		t.Error("it is not counted, so another container's DEL would turn route_localnet off")
	}
}
