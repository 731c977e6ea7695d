package subnetenv

import (
	"reflect"
	"testing"
)

func FuzzParse(f *testing.F) {
	f.Add("FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n")
	f.Add("\ufeffflannel_ipv6_network='fd00::/48, fd01::/48'\r\nFLANNEL_IPV6_SUBNET=\"fd00:0:0:1::1/64\"\r\nFLANNEL_MTU=1280\r\nFLANNEL_IPMASQ=F")
	f.Add("FLANNEL_NETWORK=10.0.0.0/8\nFLANNEL_SUBNET=10.0.0.7/32\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n")
	f.Fuzz(func(t *testing.T, text string) {
		file, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(string(file.Bytes())); err != nil || !reflect.DeepEqual(again, file) {
			t.Errorf("%+v is written and read as %+v (%v)", file, again, err)
		}
	})
}
