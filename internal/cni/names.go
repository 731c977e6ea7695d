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
	return len(name) < unix.IFNAMSIZ && !slices.Contains([]string{"", ".", "..", "all", "default"}, name) &&
		!strings.ContainsFunc(name, func(r rune) bool {
			return unicode.IsSpace(r) || !unicode.IsPrint(r) || strings.ContainsRune("/:%\ufffd", r)
		})
}
