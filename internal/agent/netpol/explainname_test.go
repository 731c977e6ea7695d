package netpol

import (
	"fmt"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestWhichWordsAreDNSNames(t *testing.T) {
	for word, want := range map[string]string{
		"API.example.com": "api.example.com true", "example.com.": "example.com true", "intranet.": "intranet true",
		"example.com": "example.com false", "db.shop.svc.example.org": "db.shop.svc.example.org false",
		"db": " false", "shop/db.x": " false", "db.shop.svc": " false", "db.shop.svc.cluster.local.": " false",
		"10.0.0.256": " false", "10.0.0.1": " false", "*.example.com": " false", "a..com": " false",
	} {
		name, certain := domainOf(word)
		expect.Equal(t, word, fmt.Sprint(name, " ", certain), want)
	}
}
