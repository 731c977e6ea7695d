package differential

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

// facts are what is seen of a side, such as "container link eth0 mtu": "1500".
type facts map[string]string

const absent = "(none)"

func (f facts) get(name string) string {
	if value, found := f[name]; found {
		return value
	}
	return absent
}

// object is decoded JSON of no fixed shape: whatever a program prints is compared.
type object = map[string]any

// add gives each leaf of decoded JSON a fact.
func (f facts) add(name string, value any) {
	switch value := value.(type) {
	case object:
		if len(value) == 0 {
			f[name] = "{}"
		}
		for key, inner := range value {
			f.add(name+" "+key, inner)
		}
	case []any:
		for i, inner := range value {
			f.add(fmt.Sprint(name, " ", i), inner)
		}
	default:
		f[name] = fmt.Sprint(value)
	}
}

const present = "present"

// addAs adds a thing, such as a route, and its attributes. The values of the naming keys name it.
func (f facts) addAs(name string, thing object, naming ...string) {
	for _, key := range naming {
		if value, found := thing[key]; found {
			name += fmt.Sprint(" ", value)
			delete(thing, key)
		}
	}
	for f.get(name) != absent {
		name += " again"
	}
	f.add(name, thing)
	f[name] = present
}

// decodeAll reads JSON values that follow one another.
func decodeAll[T any](t *testing.T, text string) (values []T) {
	t.Helper()
	decoder := json.NewDecoder(strings.NewReader(text))
	for decoder.UseNumber(); decoder.More(); {
		var value T
		if err := decoder.Decode(&value); err != nil {
			t.Fatalf("%v in:\n%s", err, text)
		}
		values = append(values, value)
	}
	return values
}

// differences has a line "name: theirs => ours" for each fact that is not the same.
// A thing that one side lacks gets one line, and its attributes none.
func differences(theirs, ours facts) (lines []string) {
	all := maps.Clone(theirs)
	maps.Copy(all, ours)
	maps.DeleteFunc(all, func(name, _ string) bool { return theirs.get(name) == ours.get(name) })
	var lacking []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if all[name] == present {
			lacking = append(lacking, name+" ")
		} else if slices.ContainsFunc(lacking, func(thing string) bool { return strings.HasPrefix(name, thing) }) {
			continue
		}
		lines = append(lines, fmt.Sprintf("%s: %s => %s", name, theirs.get(name), ours.get(name)))
	}
	return lines
}
