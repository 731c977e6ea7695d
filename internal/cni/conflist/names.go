package conflist

import (
	"strings"
	"unicode"
)

// Names are checked here, since importing the CNI library's checks would compile a regular expression at
// every start of every plugin.

const nameRule = `use letters, digits, "_", "." and "-"`

// validName reports whether a network name or a container ID is valid.
func validName(name string) bool {
	for i, c := range name {
		alphanumeric := 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' || '0' <= c && c <= '9'
		if !alphanumeric && (i == 0 || !strings.ContainsRune("_.-", c)) {
			return false
		}
	}
	return name != ""
}

func validIfName(name string) bool {
	return name != "" && len(name) <= 15 && name != "." && name != ".." &&
		!strings.ContainsAny(name, "/:") && !strings.ContainsFunc(name, unicode.IsSpace)
}
