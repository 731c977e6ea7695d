package ledger

import (
	"os"
	"slices"
	"testing"
	"time"
)

func wantCalls(t *testing.T, reader *CallReader, want ...Call) {
	t.Helper()
	if got, err := reader.Take(); err != nil || !slices.Equal(got, want) {
		t.Fatalf("took %v (%v), want %v", got, err, want)
	}
}

func TestEachCallIsTakenOnce(t *testing.T) {
	book := &Ledger{RunDir: t.TempDir()}
	add, del := Call{"ADD", "host-local", 1500 * time.Microsecond, CauseNoAddress}, Call{"DEL", "bridge", time.Minute, ""}
	if book.CountCall(add); len(book.Files()) > 0 {
		t.Fatalf("with no reader, a call has left %v", book.Files())
	}
	reader := book.NewCallReader()
	defer reader.Close()
	wantCalls(t, reader)

	// A slow plugin has the file open while the reader replaces it.
	slow, err := os.OpenFile(book.callsPath(), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer slow.Close()
	write := func(text string) {
		if _, err := slow.WriteString(text); err != nil {
			t.Fatal(err)
		}
	}
	book.CountCall(add)
	write("ADD \xff 1 \nGC bridge 1 \nDEL bridge 600")
	wantCalls(t, reader, add)
	write("00000 \n")
	book.CountCall(add)
	wantCalls(t, reader, del, add)
	wantCalls(t, reader)

	book.CountCall(del)
	next := book.NewCallReader()
	defer next.Close()
	wantCalls(t, next, del)
}

func TestCallsAreBounded(t *testing.T) {
	book := &Ledger{RunDir: t.TempDir()}
	if err := os.WriteFile(book.callsPath(), make([]byte, maxCallsBytes), 0o600); err != nil {
		t.Fatal(err)
	}
	book.CountCall(Call{Verb: "ADD", Plugin: "bridge"})
	if text, _ := os.ReadFile(book.callsPath()); len(text) != maxCallsBytes {
		t.Errorf("a full file has grown to %d bytes", len(text))
	}
}
