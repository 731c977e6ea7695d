package filelock

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	maxHoldersNamed = 3
	// Reading about a process that is stuck in the kernel can get stuck too.
	searchTimeout = 5 * time.Second
)

// Holders describes who has an flock on a file, as a clause for the error of a program that has given up waiting.
func Holders(path string) string { return describeHolders(path, wholeFile) }

func describeHolders(path string, offset int64) string {
	var pids []int
	found, described := make(chan []int, 1), make(chan string, 1)
	go func() {
		pids := findHolders(path, offset)
		found <- pids
		var names []string
		for _, pid := range pids[:min(len(pids), maxHoldersNamed)] {
			names = append(names, describe(pid))
		}
		if more := len(pids) - len(names); more > 0 {
			names = append(names, fmt.Sprint(more, " more"))
		}
		described <- strings.Join(names, " and ")
	}()
	for expired := time.After(searchTimeout); ; {
		select {
		case pids = <-found:
		case names := <-described:
			if names == "" {
				return "its holder has just let go, or is in another PID namespace; look for it with: grep lock: /proc/*/fdinfo/*"
			}
			return "held by " + names + "; end that process if it is stuck"
		case <-expired:
			if len(pids) == 0 {
				return "the search for its holder took too long; look for it with: grep lock: /proc/*/fdinfo/*"
			}
			return "held by PID " + strings.Trim(fmt.Sprint(pids), "[]") + "; end that process if it is stuck"
		}
	}
}

// findHolders returns the PIDs that hold a lock. It reads the locks of every open file, since /proc/locks
// gives no PID for an open file description lock. Processes that are not merely sleeping come first, since
// they are more likely to be stuck.
func findHolders(path string, offset int64) []int {
	locked, err := os.Stat(path)
	if err != nil {
		return nil
	}
	inode := fmt.Sprint(":", locked.Sys().(*syscall.Stat_t).Ino)
	var stuck, sleeping []int
	processes, _ := os.ReadDir("/proc")
	for _, process := range processes {
		pid, err := strconv.Atoi(process.Name())
		if err != nil {
			continue
		}
		files, _ := os.ReadDir(procPath(pid, "fdinfo"))
		holds := slices.ContainsFunc(files, func(file os.DirEntry) bool {
			if !listsLock(readProc(pid, "fdinfo", file.Name()), inode, offset) {
				return false
			}
			// The device that the kernel lists is not the one that stat gives on btrfs.
			open, err := os.Stat(procPath(pid, "fd", file.Name()))
			return err == nil && os.SameFile(open, locked)
		})
		if holds && stateOf(pid) == "sleeping" {
			sleeping = append(sleeping, pid)
		} else if holds {
			stuck = append(stuck, pid)
		}
	}
	return append(stuck, sleeping...)
}

// listsLock reads lines such as "lock: 1: OFDLCK ADVISORY WRITE -1 fe:00:1234 7 7".
func listsLock(fdinfo, inode string, offset int64) bool {
	for line := range strings.Lines(fdinfo) {
		if !strings.HasPrefix(line, "lock:") {
			continue
		}
		fields := strings.Fields(line)
		if len(fields) != 9 || !strings.HasSuffix(fields[6], inode) {
			continue
		}
		if isFlock := fields[2] == "FLOCK"; isFlock && offset == wholeFile || !isFlock && fields[7] == strconv.FormatInt(offset, 10) {
			return true
		}
	}
	return false
}

// describe describes a process. It leaves out the arguments, which may contain a password.
func describe(pid int) string {
	facts := []string{commandOf(pid), stateOf(pid)}
	if work := workOf(pid); work != "" {
		facts = append(facts, work)
	}
	threads, _ := os.ReadDir(procPath(pid, "task"))
	for _, thread := range threads {
		for word := range strings.FieldsSeq(readProc(pid, "task", thread.Name(), "children")) {
			if child, err := strconv.Atoi(word); err == nil && stateOf(child) != "zombie" {
				facts = append(facts, fmt.Sprintf("has started %s as PID %d", commandOf(child), child))
			}
		}
	}
	return fmt.Sprintf("PID %d (%s)", pid, strings.Join(facts[:min(len(facts), 6)], ", "))
}

func commandOf(pid int) string { return strconv.Quote(strings.TrimSpace(readProc(pid, "comm"))) }

// stateOf returns the kernel's words, such as "stopped" or "disk sleep".
func stateOf(pid int) string {
	_, rest, _ := strings.Cut(readProc(pid, "status"), "\nState:")
	_, rest, _ = strings.Cut(rest, "(")
	if state, _, found := strings.Cut(rest, ")"); found {
		return state
	}
	return "ended"
}

// workOf describes the CNI call that a plugin process was started for, or returns "".
func workOf(pid int) string {
	environment := strings.Split(readProc(pid, "environ"), "\x00")
	work := valueOf(environment, "CNI_COMMAND")
	if id := valueOf(environment, "CNI_CONTAINERID"); id != "" {
		work += fmt.Sprintf(" of %q in container %q", valueOf(environment, "CNI_IFNAME"), id)
	}
	args := strings.Split(valueOf(environment, "CNI_ARGS"), ";")
	if pod := valueOf(args, "K8S_POD_NAME"); pod != "" {
		work += fmt.Sprintf(" of pod %q", valueOf(args, "K8S_POD_NAMESPACE")+"/"+pod)
	}
	return work
}

func valueOf(pairs []string, key string) string {
	for _, pair := range pairs {
		if value, found := strings.CutPrefix(pair, key+"="); found {
			return value
		}
	}
	return ""
}

func procPath(pid int, names ...string) string {
	return filepath.Join("/proc", strconv.Itoa(pid), filepath.Join(names...))
}

// readProc returns nothing for a process that has ended.
func readProc(pid int, names ...string) string {
	data, _ := os.ReadFile(procPath(pid, names...))
	return string(data)
}
