package main

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// residence is a process's resident memory in bytes: now, the part of that which is files' pages, and at its peak.
type residence struct{ now, files, peak int64 }

func residenceOf(pid int) (r residence, _ error) {
	for key, size := range map[string]*int64{"VmRSS": &r.now, "RssFile": &r.files, "VmHWM": &r.peak} {
		text, err := procField(fmt.Sprintf("/proc/%d/status", pid), key)
		if err != nil {
			return r, err
		} else if _, err := fmt.Sscanf(text, "%d kB", size); err != nil {
			return r, fmt.Errorf("parse %s %q: %w", key, text, err)
		}
		*size <<= 10
	}
	return r, nil
}

// processorTime returns what a process has used, with the programs that it has run.
func processorTime(pid int) (time.Duration, error) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return 0, err
	}
	// utime, stime, cutime and cstime, in the hundredths of a second that Linux shows on every architecture in use.
	const first, tick = 11, 10 * time.Millisecond
	_, fields, _ := strings.Cut(string(text), ") ")
	var total time.Duration
	for _, field := range strings.Fields(fields)[first : first+4] {
		var ticks time.Duration
		if _, err := fmt.Sscan(field, &ticks); err != nil {
			return 0, fmt.Errorf("parse the stat of process %d: %w", pid, err)
		}
		total += ticks * tick
	}
	return total, nil
}
