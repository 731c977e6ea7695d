package calico

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/proptest"
)

func TestMain(m *testing.M) { proptest.Main(m, 200) }
