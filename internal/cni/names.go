package cni

import (
	"slices"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
)

// LinkNameRule is for errors. The kernel takes '%' for a pattern, and keeps "all" and "default" for its sysctls.
const LinkNameRule = "must be 1 to 15 bytes, with no '/', ':', '%' or white space"

// ValidLinkName reports whether a name follows it.
func ValidLinkName(name string) bool {
	return len(name) < unix.IFNAMSIZ && ValidAltName(name)
}

// AltNameRule is for a link that exists, which may be known by one of its alternative names.
const AltNameRule = "must be 1 to 127 bytes, with no '/', ':', '%' or white space"

// ValidAltName reports whether a name follows it.
func ValidAltName(name string) bool {
	const size = 128 // ALTIFNAMSIZ
	return len(name) < size && !slices.Contains([]string{"", ".", "..", "all", "default"}, name) &&
		!strings.ContainsFunc(name, func(r rune) bool {
			return unicode.IsSpace(r) || !unicode.IsPrint(r) || strings.ContainsRune("/:%\ufffd", r)
		})
}
