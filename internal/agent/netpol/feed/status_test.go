package feed

import (
	"testing"

	"github.com/cleatnet/cleat/internal/policy/source"
	"github.com/cleatnet/cleat/internal/testkit/expect"
)

func TestAPolicyThatDoesNothingIsNotSaidToFailClosed(t *testing.T) {
	for networks, want := range map[string]string{"": "NoEffect", "lan storage": "NoEffect", "lan,a b": "FailsClosed", "lan": "AsWritten"} {
		p := source.MultiNetworkPolicy{}.Translate(source.Meta{Namespace: "shop", Name: "db",
			Annotations: map[string]string{source.NetworksAnnotation: networks}})
		expect.Equal(t, "the reason for "+networks, conditionOf(p, 1).Reason, want)
	}
}
