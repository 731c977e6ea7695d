package nettest

import (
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
