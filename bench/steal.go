package main

import (
	"fmt"
	"os"
)

// cpuTime is the machine's CPU time since boot, in ticks. What a hypervisor
// steals can double every figure, so the report says how much it was.
type cpuTime struct{ used, stolen int64 }

func readCPUTime() (cpuTime, error) {
	text, err := os.ReadFile("/proc/stat")
	if err != nil {
		return cpuTime{}, fmt.Errorf("read CPU time: %w", err)
	}
	var user, nice, system, idle, iowait, irq, softirq, steal int64
	_, err = fmt.Sscanf(string(text), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &iowait, &irq, &softirq, &steal)
	if err != nil {
		return cpuTime{}, fmt.Errorf("parse /proc/stat: %w", err)
	}
	return cpuTime{used: user + nice + system + irq + softirq, stolen: steal}, nil
}

// stolenSince is the percentage of the CPU time wanted since start that was stolen.
func (c cpuTime) stolenSince(start cpuTime) float64 {
	stolen := c.stolen - start.stolen
	return 100 * float64(stolen) / float64(stolen+c.used-start.used)
}
