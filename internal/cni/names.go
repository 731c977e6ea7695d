package cni

import (
	"slices"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
)

// LinkNameRule describes a valid link name, for error messages. The kernel treats '%' as a pattern, and reserves "all"
// and "default" for its sysctls.
const LinkNameRule = "must be 1 to 15 bytes, with no '/', ':', '%' or white space"

// ValidLinkName reports whether a name follows LinkNameRule.
func ValidLinkName(name string) bool {
	return len(name) < unix.IFNAMSIZ && ValidAltName(name)
}

// AltNameRule describes a valid name of an existing link, which may be one of the link's longer alternative names.
const AltNameRule = "must be 1 to 127 bytes, with no '/', ':', '%' or white space"

// ValidAltName reports whether a name follows AltNameRule.
func ValidAltName(name string) bool {
	const size = 128 // ALTIFNAMSIZ
	return len(name) < size && !slices.Contains([]string{"", ".", "..", "all", "default"}, name) &&
		!strings.ContainsFunc(name, func(r rune) bool {
			return unicode.IsSpace(r) || !unicode.IsPrint(r) || strings.ContainsRune("/:%\ufffd", r)
		})
}
