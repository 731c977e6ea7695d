package enforce

import (
	"encoding/hex"
	"fmt"
	"testing"

	"golang.org/x/sys/unix"
)

func TestParsePacket(t *testing.T) {
	const v4, v6 = "0a000001" + "0a000002", "fd000000000000000000000000000001" + "fd000000000000000000000000000002"
	for _, test := range []struct {
		etherType    uint16
		packet, want string
	}{
		{unix.ETH_P_IP, "4500002800004000" + "40060000" + v4 + "c0000050", "10.0.0.1 10.0.0.2 tcp 80"},
		{unix.ETH_P_IP, "4600002800000000" + "40840000" + v4 + "01010101" + "c0000051", "10.0.0.1 10.0.0.2 sctp 81"},
		{unix.ETH_P_IP, "45000028000000b9" + "40110000" + v4 + "c0000050", "10.0.0.1 10.0.0.2 udp 0"},
		{unix.ETH_P_IP, "4500002800000000" + "40010000" + v4 + "08001234", "10.0.0.1 10.0.0.2 icmp 0"},
		{unix.ETH_P_IPV6, "6000000000081140" + v6 + "c0000035", "fd00::1 fd00::2 udp 53"},
		{unix.ETH_P_ARP, "0001080006040001" + "020000000001" + "0a000001" + "000000000000" + "0a000002", "10.0.0.1 10.0.0.2 arp 0"},
	} {
		packet, _ := hex.DecodeString(test.packet)
		if flow := parsePacket(test.etherType, packet); fmt.Sprint(flow.From, " ", flow.To, " ", flow.Protocol, " ", flow.Port) != test.want {
			t.Errorf("got %+v, want %s", flow, test.want)
		}
		for size := range packet {
			if flow := parsePacket(test.etherType, packet[:size:size]); flow.Port != 0 {
				t.Errorf("%s: got the port %d from %d bytes", test.want, flow.Port, size)
			}
		}
	}
}
