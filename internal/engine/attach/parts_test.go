package attach

import (
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/cleatnet/cleat/internal/ledger"
	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 200) }

// withField returns parts that have only their ith field.
func withField(i int) (parts ledger.Parts) {
	if field := reflect.ValueOf(&parts).Elem().Field(i); field.Kind() == reflect.Bool {
		field.SetBool(true)
	} else {
		field.Set(reflect.New(field.Type().Elem()))
	}
	return parts
}

func TestEveryFieldHasOneKind(t *testing.T) {
	samples := map[string]ledger.Parts{"a chained Delegate": {Delegate: &ledger.Delegate{Chained: true}}}
	for i, field := range reflect.VisibleFields(reflect.TypeFor[ledger.Parts]()) {
		samples[field.Name] = withField(i)
	}
	for name, parts := range samples {
		found := kindsIn(parts)
		if len(found) != 1 {
			t.Errorf("%s has %d entries in kinds, want 1", name, len(found))
			continue
		}
		k := found[0]
		if k.remove == nil || k.stage < dependents || k.stage > addresses {
			t.Errorf("%s would be left on the host: it needs remove and a stage", name)
		}
		if k.check == nil && (k.repair != nil || k.repairLocked != nil) {
			t.Errorf("%s would never be repaired, since no check finds it at fault", name)
		}
	}
	if len(kinds()) != len(samples) || len(kindsIn(ledger.Parts{})) > 0 {
		t.Errorf("kinds has %d entries, want one for each of the %d kinds of part and none for a step without parts", len(kinds()), len(samples))
	}
}

// An address that was freed at an earlier stage could be given out while a link or a rule still has it.
func TestAddressesAreFreedLast(t *testing.T) {
	for _, parts := range []ledger.Parts{{Leases: new(ledger.Leases)}, {Pooled: new(ledger.Pooled)},
		{Assigned: new(ledger.Assigned)}, {Delegate: new(ledger.Delegate)}} {
		if got := kindsIn(parts)[0].stage; got != addresses {
			t.Errorf("%+v is removed at stage %d", parts, got)
		}
	}
}

func TestRecordingPartsDropsNone(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var step ledger.Parts
		last := map[int]ledger.Parts{}
		for _, i := range rapid.SliceOf(rapid.IntRange(0, reflect.TypeFor[ledger.Parts]().NumField()-1)).Draw(t, "fields") {
			last[i] = withField(i)
			step.Merge(last[i])
		}
		for field, value := range reflect.ValueOf(step).Fields() {
			if want := reflect.ValueOf(last[field.Index[0]]).Field(field.Index[0]); !value.Equal(want) {
				t.Fatalf("%s is %v, want the last that was recorded, %v", field.Name, value, want)
			}
		}
	})
}

func sample(t *testing.T, name string) *ledger.Record {
	t.Helper()
	record := new(ledger.Record)
	data, err := os.ReadFile("../../ledger/testdata/" + name)
	if err == nil {
		err = json.Unmarshal(data, record)
	}
	if err != nil {
		t.Fatal(err)
	}
	return record
}

func TestDescribe(t *testing.T) {
	var got []string
	for _, thing := range describe(sample(t, "1-chain.json")) {
		got = append(got, thing.Kind+"|"+thing.Where+"|"+thing.Text)
	}
	want := []string{
		"lease||/var/lib/cni/networks/web/10.88.0.2",
		"lease||/var/lib/cni/networks/web/fd88::2",
		"link|container|eth0 02:00:00:00:00:01 [10.88.0.2/16 fd88::2/64] in /run/netns/cni-1",
		"link|host|veth1a2b3c4d5e6 fe:11:22:33:44:55 on bridge cni0",
		"route|host|10.88.0.0/16 dev cni0 src 10.88.0.1",
		"route|container|10.88.0.0/16 dev eth0",
		"route|container|fd88::/64 dev eth0",
		"route|container|0.0.0.0/0 via 10.88.0.1 dev eth0",
		"limit|host|10000000 bit/s with a burst of 62500 bytes into the container, on veth1a2b3c4d5e6",
		"link|host|bwp1a2b3c4d5e6f fe:11:22:33:44:66, an ifb fed by veth1a2b3c4d5e6",
		"limit|host|1000000 bit/s with a burst of 6250 bytes out of the container, on bwp1a2b3c4d5e6f",
		"setting|host|veth1a2b3c4d5e6 is isolated",
		"setting|container|net/core/somaxconn = 512",
		`setting|container|{"mac":"02:00:00:00:00:02","promisc":true,"mtu":1400,"allmulti":false,"txQLen":0} on eth0`,
		"link|container|lo",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestOnlyThirdPartiesAndTheClusterAreRemote(t *testing.T) {
	var got []string
	for i, field := range reflect.VisibleFields(reflect.TypeFor[ledger.Parts]()) {
		if isRemote(ledger.Step{Parts: withField(i)}) {
			got = append(got, field.Name)
		}
	}
	if want := []string{"Delegate", "Pooled", "Assigned", "Group"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestSpoofCheckFollowsTuning(t *testing.T) {
	veth := func(checked bool) ledger.Parts {
		return ledger.Parts{Veth: &ledger.Veth{Host: ledger.HostLink{Name: "veth1"}, SpoofCheck: checked, Inside: ledger.Inside{MAC: "first"}}}
	}
	tuning := func(mac string) ledger.Parts {
		return ledger.Parts{Tuning: &ledger.Tuning{Wanted: ledger.LinkSettings{MAC: mac}}}
	}
	for _, c := range []struct {
		steps     []ledger.Parts
		port, mac string
	}{
		{[]ledger.Parts{veth(false), tuning("second")}, "", ""},
		{[]ledger.Parts{veth(true)}, "veth1", "first"},
		{[]ledger.Parts{veth(true), tuning("second"), tuning("")}, "veth1", "second"},
	} {
		record := new(ledger.Record)
		for _, parts := range c.steps {
			record.Steps = append(record.Steps, ledger.Step{Parts: parts})
		}
		if port, mac := spoofCheckOf(record); port != c.port || mac != c.mac {
			t.Errorf("got %q and %q, want %q and %q", port, mac, c.port, c.mac)
		}
	}
}
