package udp

import (
	"sync"
	"time"
)

// limiter is a token bucket that starts full. Only packets that are being dropped meet its lock.
type limiter struct {
	every time.Duration
	burst int

	mu sync.Mutex
	// full is when the bucket will be full again.
	full time.Time
}

func (l *limiter) allow(now time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.full.Before(now) {
		l.full = now
	}
	if l.full.Sub(now) > time.Duration(l.burst-1)*l.every {
		return false
	}
	l.full = l.full.Add(l.every)
	return true
}
