package checksum

import "testing"

func TestTheExampleOfRFC1071(t *testing.T) {
	message := []byte{0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7}
	for name, test := range map[string]struct{ got, want uint16 }{
		"whole":             {Of(message), ^uint16(0xddf2)},
		"in parts":          {Of(message[:2], nil, message[2:]), ^uint16(0xddf2)},
		"with its checksum": {Of(message, []byte{0x22, 0x0d}), 0},
		"of odd length":     {Of(message[:7]), ^uint16(0xddf2 - 0xf7)},
	} {
		if test.got != test.want {
			t.Errorf("%s: got %#04x, want %#04x", name, test.got, test.want)
		}
	}
}
