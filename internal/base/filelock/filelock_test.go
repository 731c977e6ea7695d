package filelock

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// views returns two paths of one lock file, the second through a read-only mount.
func views(t *testing.T) (writable, readOnly string) {
	dir := t.TempDir()
	writable = filepath.Join(dir, "lock")
	must(Byte(writable, 0, false)).Release()
	mounted := make(chan error)
	go func() {
		runtime.LockOSThread() // The thread ends with this goroutine, and its mount namespace with it.
		err := unix.Unshare(unix.CLONE_NEWNS)
		if err == nil {
			err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
		}
		if err == nil {
			err = errors.Join(unix.Mount(dir, dir, "", unix.MS_BIND, ""), unix.Mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
		}
		readOnly = fmt.Sprintf("/proc/%d/root%s", unix.Gettid(), writable)
		mounted <- err
		<-t.Context().Done()
	}()
	if err := <-mounted; err != nil {
		t.Fatalf("mount a read-only view, which needs root: %v", err)
	}
	if _, err := os.OpenFile(readOnly, os.O_RDWR, 0); !errors.Is(err, unix.EROFS) {
		t.Fatalf("opening the read-only view for writing: %v", err)
	}
	return writable, readOnly
}

type taker struct {
	name   string
	shared bool
	take   func(offset int64, wait bool) (*Lock, error)
}

func takers(t *testing.T) []taker {
	writable, readOnly := views(t)
	return []taker{
		{"exclusive", false, func(offset int64, wait bool) (*Lock, error) { return Byte(writable, offset, wait) }},
		{"exclusive, read-only", false, func(offset int64, wait bool) (*Lock, error) { return Byte(readOnly, offset, wait) }},
		{"shared", true, func(offset int64, wait bool) (*Lock, error) { return SharedByte(writable, offset, wait) }},
		{"shared, read-only", true, func(offset int64, wait bool) (*Lock, error) { return SharedByte(readOnly, offset, wait) }},
		{"an earlier release's", false, func(offset int64, wait bool) (*Lock, error) {
			file, command := must(os.OpenFile(writable, os.O_RDWR, 0)), unix.F_OFD_SETLK
			if wait {
				command = unix.F_OFD_SETLKW
			}
			if unix.FcntlFlock(file.Fd(), command, &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}) != nil {
				return nil, errors.Join(ErrBusy, file.Close())
			}
			return &Lock{file}, nil
		}},
	}
}

func TestOnlySharedLocksGoTogether(t *testing.T) {
	all := takers(t)
	for _, offset := range []int64{0, 77, 1 << 62} {
		for _, first := range all {
			for _, second := range all {
				held := must(first.take(offset, false))
				must(second.take(offset+1, false)).Release()
				lock, err := second.take(offset, false)
				if err == nil {
					lock.Release()
				}
				if together := first.shared && second.shared; together && err != nil || !together && !errors.Is(err, ErrBusy) {
					t.Errorf("byte %d: %s beside %s: %v", offset, second.name, first.name, err)
				}
				held.Release()
				must(second.take(offset, false)).Release()
			}
		}
	}
}

func TestWaitersExcludeEachOther(t *testing.T) {
	var running sync.WaitGroup
	var sharers, owners atomic.Int32
	all := takers(t)
	for _, one := range append(all, all...) {
		running.Go(func() {
			for range 100 {
				lock, inside := must(one.take(5, true)), &owners
				if one.shared {
					inside = &sharers
				}
				inside.Add(1)
				runtime.Gosched()
				if o, s := owners.Load(), sharers.Load(); one.shared && o > 0 || !one.shared && (o > 1 || s > 0) {
					t.Errorf("%s: %d exclusive and %d shared holders", one.name, o, s)
				}
				inside.Add(-1)
				lock.Release()
			}
		})
	}
	running.Wait()
}

// shorten sets this process's timeouts for one test.
func shorten(t *testing.T, longest time.Duration, shared bool) {
	set := func(longest, least time.Duration, shared bool) {
		waits.Lock()
		defer waits.Unlock()
		waits.longest, waits.least, waits.shareTimeout, waits.spent = longest, least, shared, 0
	}
	least := waits.least
	set(longest, time.Millisecond, shared)
	t.Cleanup(func() { set(Timeout, least, false) })
}

// handToStopped passes a lock to a plugin that is then stopped.
func handToStopped(t *testing.T, lock *Lock) *os.Process {
	child := exec.Command("sleep", "600")
	child.ExtraFiles = []*os.File{lock.file}
	child.Env = []string{"CNI_COMMAND=ADD", "CNI_CONTAINERID=c1", "CNI_IFNAME=eth0", "CNI_ARGS=K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"}
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = child.Process.Kill(), child.Wait() })
	lock.Release()
	_ = child.Process.Signal(syscall.SIGSTOP)
	must(unix.Wait4(child.Process.Pid, nil, unix.WUNTRACED, nil))
	return child.Process
}

func TestATimeoutNamesTheHolder(t *testing.T) {
	shorten(t, 20*time.Millisecond, false)
	all, path := takers(t), filepath.Join(t.TempDir(), "lock")
	whole := taker{name: "flock", take: func(int64, bool) (*Lock, error) { return Whole(path, 0o600) }}
	bystander := handToStopped(t, must(all[0].take(99, false)))
	for i, pair := range [][2]taker{{all[0], all[0]}, {all[0], all[2]}, {all[2], all[0]}, {all[1], all[1]}, {all[1], all[3]}, {whole, whole}} {
		holder := handToStopped(t, must(pair[0].take(int64(i), false)))
		_, err := pair[1].take(int64(i), true)
		want := fmt.Sprintf(`held by PID %d ("sleep", stopped, ADD of "eth0" in container "c1" of pod "shop/web");`, holder.Pid)
		if !errors.Is(err, ErrTimeout) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s beside %s (PID %d has another byte): %v, want %s", pair[1].name, pair[0].name, bystander.Pid, err, want)
		}
	}
}

// These two prove a wait short by its outcome: the lock is freed long before a whole timeout would end.

func TestAStuckLockIsWaitedForOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	held := must(Byte(path, 0, false))
	if _, err := ByteWithin(path, 0, time.Millisecond); !errors.Is(err, ErrTimeout) {
		t.Fatalf("a short wait: %v", err)
	}
	waits.Lock()
	for _, abandoned := range waits.abandoned {
		abandoned.since = abandoned.since.Add(-Timeout)
	}
	waits.Unlock()
	defer time.AfterFunc(Timeout/2, held.Release).Stop()
	before := runtime.NumGoroutine()
	for range 100 {
		if _, err := Byte(path, 0, true); !errors.Is(err, ErrTimeout) {
			t.Fatalf("a wait after a whole timeout: %v", err)
		}
	}
	if grown := runtime.NumGoroutine() - before; grown > 10 {
		t.Errorf("%d more waiters are left", grown)
	}
	held.Release()
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		if lock, err := Byte(path, 0, true); err == nil {
			lock.Release()
			break
		} else if time.Since(start) > Timeout/2 {
			t.Fatalf("once the holder has let go: %v", err)
		}
	}
}

func TestOneCallsWaitsShareATimeout(t *testing.T) {
	shorten(t, Timeout, true)
	path := filepath.Join(t.TempDir(), "lock")
	first, second := must(Byte(path, 0, false)), must(Byte(path, 1, false))
	defer first.Release()
	defer second.Release()
	defer time.AfterFunc(Timeout/2, func() { first.Release(); second.Release() }).Stop()
	waits.spent = Timeout - 20*time.Millisecond
	for offset := range int64(2) {
		if _, err := Byte(path, offset, true); !errors.Is(err, ErrTimeout) {
			t.Errorf("byte %d: %v", offset, err)
		}
	}
	if waits.spent < Timeout {
		t.Errorf("only %v counts as spent", waits.spent)
	}
}

func TestAShortWaitDoesNotShortenTheNext(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	held := must(SharedByte(path, 0, false))
	if _, err := ByteWithin(path, 0, time.Millisecond); !errors.Is(err, ErrTimeout) {
		t.Fatalf("a short wait: %v", err)
	}
	must(SharedByteWithin(path, 0, 0)).Release()
	time.AfterFunc(50*time.Millisecond, held.Release)
	must(Byte(path, 0, true)).Release()
}
