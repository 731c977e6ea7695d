package main

import (
	"fmt"
	"time"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// A round here takes seconds, and a kubelet takes only 110 pods.
const maxRuntimeRounds = 20

// contender is one way to start a container, timed as its user would.
type contender struct {
	title string
	once  func() (time.Duration, error)
}

// measureRuntimes times whole commands, of which the network is only a part.
func measureRuntimes(t *nettest.Program, opts options, installed string) (string, error) {
	opts.rounds = min(opts.rounds, maxRuntimeRounds)
	podman, err := measurePodman(t, opts, installed)
	if err != nil {
		return "", err
	}
	pods, err := measurePodStart(t, opts, installed)
	return podman + "\n\n" + pods, err
}

// race has the contenders take turns, and a different one go first in each round. It returns their table.
func race(title string, rounds int, contenders ...contender) (string, error) {
	timings := make([]samples, len(contenders))
	for round := range untimedRounds + rounds {
		for turn := range contenders {
			i := (round + turn) % len(contenders)
			took, err := contenders[i].once()
			if err != nil {
				return "", fmt.Errorf("%s: %s: %w", title, contenders[i].title, err)
			} else if round >= untimedRounds {
				timings[i] = append(timings[i], took)
			}
		}
	}
	var rows [][]string
	for i, s := range timings {
		rows = append(rows, []string{contenders[i].title, fmt.Sprintf("%.0f / %.0f", milliseconds(s.median()), milliseconds(s.p95()))})
	}
	return table([]string{fmt.Sprintf("%s, %d rounds", title, rounds), "ms, median / p95"}, rows), nil
}
