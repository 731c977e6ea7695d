// Package bom handles the UTF-8 byte-order mark, which some editors write at the start of a file.
package bom

import "bytes"

// Trim returns text without a leading byte-order mark.
func Trim[Text string | []byte](text Text) Text {
	return Text(bytes.TrimPrefix([]byte(text), []byte("\ufeff")))
}
