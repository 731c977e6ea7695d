package nettest

import (
	"fmt"
	"os"
	"strconv"
	"time"
)

// Scaled stretches a deadline by the whole number in CLEAT_TEST_SLOWDOWN, for an emulated machine.
func Scaled(deadline time.Duration) time.Duration {
	if factor, err := strconv.Atoi(os.Getenv("CLEAT_TEST_SLOWDOWN")); err == nil && factor > 1 {
		return deadline * time.Duration(factor)
	}
	return deadline
}

// Eventually polls until cond holds, and fails the test if it never does.
func Eventually(t TB, what string, cond func() bool) {
	t.Helper()
	if !poll(30*time.Second, cond) {
		t.Fatalf("timed out waiting for %s", what)
	}
}

// await is Eventually for a condition that runs inside the namespace.
func (n *Namespace) await(what string, cond func() bool) {
	n.t.Helper()
	n.Must(func() error {
		if !poll(30*time.Second, cond) {
			return fmt.Errorf("timed out waiting for %s", what)
		}
		return nil
	})
}

// poll reports whether cond comes to hold within the timeout, scaled. The pauses grow with
// the wait, so that on a busy machine the polling does not slow down what it waits for.
func poll(timeout time.Duration, cond func() bool) bool {
	start, pause := time.Now(), Scaled(2*time.Millisecond)
	for !cond() {
		waited := time.Since(start)
		if waited > Scaled(timeout) {
			return false
		}
		time.Sleep(min(max(pause, waited), Scaled(100*time.Millisecond)))
	}
	return true
}
