package vxlan

import "testing"

func TestPeersMAC(t *testing.T) {
	const none = "00:00:00:00:00:00"
	for data, want := range map[string]string{
		`{"VNI":1,"VtepMAC":"aa:bb:cc:dd:ee:ff"}`: "aa:bb:cc:dd:ee:ff",
		`{"VtepMAC":"AA:BB:CC:DD:EE:FF"}`:         "aa:bb:cc:dd:ee:ff",
		``:                                        none,
		`{"VNI":1}`:                               none,
		`{"VtepMAC":"aa:bb:cc:dd:ee:ff:00:11"}`:   none,
		// A forwarding entry for either would draw the frames of others.
		`{"VtepMAC":"00:00:00:00:00:00"}`: none,
		`{"VtepMAC":"ff:ff:ff:ff:ff:ff"}`: none,
	} {
		if got, err := parseData(data); got.String() != want || (err != nil) != (want == none) {
			t.Errorf("%s: got %s (%v), want %s", data, got, err, want)
		}
	}
}
