package torture

import (
	"fmt"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// failure is a broken promise. Shrinking keeps to failures of one kind.
type failure struct {
	kind, detail string
	// step counts from 1, and is past the last for a failure at the end.
	step int
}

func (f *failure) Error() string { return f.kind + ": " + f.detail }

func fail(kind, format string, args ...any) {
	panic(&failure{kind: kind, detail: fmt.Sprintf(format, args...)})
}

// catch returns what fn passed to fail.
func catch(fn func()) (f *failure) {
	defer func() {
		if caught := recover(); caught != nil {
			if f, _ = caught.(*failure); f == nil {
				panic(caught)
			}
		}
	}()
	fn()
	return nil
}

// scope is the nettest.TB of one host, whose failure must not end the test before it is shrunk.
type scope struct{ nettest.Program }

func (*scope) Fatalf(format string, args ...any) { fail("the host", format, args...) }
