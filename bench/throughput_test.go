package main

import (
	"strings"
	"testing"
)

func TestThroughputReport(t *testing.T) {
	got := throughputReport([]outcome{
		{contest{backend: "near", baseline: "b", target: 0.95}, rates{9.499, 1, 30}, rates{10, 10, 10}},
		{contest{backend: "fast", baseline: "b", target: 2}, rates{2, 4, 6}, rates{1, 2, 3}},
		{contest{backend: "alone"}, rates{1, 2, 3}, nil},
	})
	for _, want := range []string{"0.94 (target 0.95: **missed**)", "| 2.00 (1.50 to 2.50) | 2.00 (target 2: met) |", "| alone | 2.00 (1.50 to 2.50) | none |"} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in\n%s", want, got)
		}
	}
}
