package ledger

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// The records in testdata are frozen: every later release must open them whole. Add new ones, and change none.
func samples(t testing.TB) map[string][]byte {
	paths, _ := filepath.Glob("testdata/*.json")
	all := map[string][]byte{}
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		all[filepath.Base(path)] = data
	}
	return all
}

// open stores data where the record that it describes belongs, and loads it.
func open(t *testing.T, book *Ledger, data []byte) (*Record, error) {
	var key Key
	_ = json.Unmarshal(data, &key) // If it cannot be read, neither can the record.
	path := book.RecordPath(key.Tag())
	if err := inDirectory(path, func() error { return os.WriteFile(path, data, 0o600) }); err != nil {
		t.Fatal(err)
	}
	return book.Load(key.Tag())
}

func saved(t *testing.T, book *Ledger, record *Record) []byte {
	err := book.Save(record)
	data, readErr := os.ReadFile(book.RecordPath(record.Tag()))
	if err := errors.Join(err, readErr); err != nil {
		t.Fatal(err)
	}
	return data
}

func TestReleasedRecordsOpenWhole(t *testing.T) {
	book := &Ledger{StateDir: t.TempDir()}
	for name, data := range samples(t) {
		record, err := open(t, book, data)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		// Written again, it has lost nothing, and a release that knows format 3 can still read it if it could before.
		var before, after map[string]any
		if err := errors.Join(json.Unmarshal(data, &before), json.Unmarshal(saved(t, book, record), &after)); err != nil {
			t.Fatal(err)
		}
		before["format"] = max(before["format"].(float64), 3)
		if diff := cmp.Diff(before, after); diff != "" {
			t.Errorf("%s (-released +now):\n%s", name, diff)
		}
	}
}

// noteFields maps each field that can be stored below value to whether it was seen with a value.
func noteFields(value reflect.Value, set map[string]bool) {
	switch kind := value.Type(); kind.Kind() {
	case reflect.Pointer, reflect.Slice:
		noteFields(reflect.Zero(kind.Elem()), set)
		if kind.Kind() == reflect.Slice {
			for _, element := range value.Seq2() {
				noteFields(element, set)
			}
		} else if !value.IsNil() {
			noteFields(value.Elem(), set)
		}
	case reflect.Struct:
		for field, inner := range value.Fields() {
			if name := kind.String() + "." + field.Name; field.IsExported() {
				set[name] = set[name] || !inner.IsZero()
				noteFields(inner, set)
			}
		}
	default:
	}
}

func TestEveryFieldHasASample(t *testing.T) {
	book, set := &Ledger{StateDir: t.TempDir()}, map[string]bool{}
	noteFields(reflect.ValueOf(Record{}), set)
	for _, data := range samples(t) {
		record, _ := open(t, book, data)
		noteFields(reflect.ValueOf(record), set)
	}
	for name, seen := range set {
		if !seen {
			t.Errorf("no record in testdata has %s; add one, and raise Format if an older release would misread it", name)
		}
	}
}

// A tag names a record's file, its links and its rules, and a claim's name a file.
func TestReleasedNames(t *testing.T) {
	record, err := open(t, &Ledger{StateDir: t.TempDir()}, samples(t)["1-chain.json"])
	if err != nil {
		t.Fatal(err)
	}
	mappings := record.Firewalls()[1].Mappings()
	got := fmt.Sprintln(record.Tag(), mappings[0].Claim(), mappings[1].Claim(), Masqueraded.Claim(record.Addresses()[1].Addr()))
	if want := "c60228c7d4c4ffc31060 tcp-8080-0.0.0.0 bound/udp-53-192.0.2.1 masquerade-fd88::2\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNewerFormatIsNotDamage(t *testing.T) {
	book := &Ledger{StateDir: t.TempDir()}
	// Whatever else has changed, a later release keeps the key format at the top.
	newer := fmt.Sprintf(`{"network":"web","steps":{"shape":"another"},"created":7,"format":%d}`, Format+1)
	if _, err := open(t, book, []byte(newer)); !errors.Is(err, ErrNewerFormat) || errors.Is(err, ErrCorrupt) {
		t.Errorf("got %v, want ErrNewerFormat", err)
	}
}

func FuzzRecord(f *testing.F) {
	for _, data := range samples(f) {
		f.Add(data)
		f.Add(data[:len(data)/2])
	}
	book := &Ledger{StateDir: f.TempDir()}
	f.Fuzz(func(t *testing.T, data []byte) {
		record, err := open(t, book, data)
		defer os.RemoveAll(book.path(recordsDir))
		if err != nil {
			if !errors.Is(err, ErrCorrupt) && !errors.Is(err, ErrNewerFormat) {
				t.Errorf("neither damaged nor newer: %v", err)
			}
			return
		}
		// What the reaper asks of any record.
		for _, part := range record.Firewalls() {
			for _, mapping := range part.Mappings() {
				mapping.Claim()
			}
		}
		_, _ = record.Addresses(), record.String()
		first := saved(t, book, record)
		if again, err := book.Load(record.Tag()); err != nil || !bytes.Equal(saved(t, book, again), first) {
			t.Errorf("%s does not survive another load and save (%v)", first, err)
		}
	})
}
