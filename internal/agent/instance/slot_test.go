package instance

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/ledger"
)

func newLedger(t *testing.T) *ledger.Ledger {
	return &ledger.Ledger{StateDir: t.TempDir(), RunDir: t.TempDir()}
}

// take plays an agent that starts with a subnet file and a store.
func take(t *testing.T, book *ledger.Ledger, file, store string) (*Locks, ledger.Overlay, error) {
	locks, overlay := NewLocks(book), ledger.Overlay{SubnetFile: book.RunDir + "/" + file, Store: store}
	t.Cleanup(locks.ReleaseAll)
	var err error
	if overlay.Slot, err = locks.TakeSlot(overlay, false); err != nil {
		locks.ReleaseAll()
	}
	return locks, overlay, err
}

func TestEachOverlayGetsASlotOfItsOwn(t *testing.T) {
	book := newLedger(t)
	for slot := range ledger.Slots {
		if _, overlay, err := take(t, book, fmt.Sprint("file", slot), fmt.Sprint("store", slot)); err != nil || overlay.Slot != slot {
			t.Fatalf("got slot %d and %v, want slot %d", overlay.Slot, err, slot)
		}
	}
	if others := OtherSlots(book, 0); len(others) != int(ledger.Slots)-1 || slices.Contains(others, 0) {
		t.Errorf("the others of slot 0 are %v", others)
	}
	if _, _, err := take(t, book, "one", "more"); err == nil {
		t.Error("one overlay too many got a slot")
	}
}

func TestAnOverlayIsKnownByItsFileOrItsStore(t *testing.T) {
	book := newLedger(t)
	_, first, _ := take(t, book, "blue.env", "blue")
	locks, second, _ := take(t, book, "green.env", "green")
	Record(book, first)
	Record(book, second)
	for _, flags := range []string{"green.env moved", "moved.env green"} {
		file, store, _ := strings.Cut(flags, " ")
		if _, _, err := take(t, book, file, store); !errors.Is(err, ErrAnotherAgent) {
			t.Errorf("%s, beside the running agent: got %v", flags, err)
		}
		locks.ReleaseAll()
		var overlay ledger.Overlay
		var err error
		if locks, overlay, err = take(t, book, file, store); err != nil || overlay.Slot != second.Slot {
			t.Errorf("%s, after a restart: got slot %d and %v, want slot %d", flags, overlay.Slot, err, second.Slot)
		}
	}
}

func TestLocksAreTakenAgainAfterTheirFileIsDeleted(t *testing.T) {
	book := newLedger(t)
	locks, _, _ := take(t, book, "subnet.env", "store")
	deleteFile := func() {
		if err := os.Remove(book.AgentLockPath()); err != nil {
			t.Fatal(err)
		}
	}
	deleteFile()
	if err := locks.Renew(); err != nil || !book.AgentHolds(ledger.OverlayAgent(0)) {
		t.Fatalf("the lock is not back: %v", err)
	}
	deleteFile()
	if _, _, err := take(t, book, "subnet.env", "store"); err != nil {
		t.Fatal(err)
	}
	if err := locks.Renew(); !errors.Is(err, ErrAnotherAgent) {
		t.Errorf("with another agent first at the new file, got %v", err)
	}
}
