package nettest

// OwnTable makes an nftables table that no other program can change, with one chain that rejects
// what is forwarded. The kernel removes it when the program that this returns ends.
func (n *Namespace) OwnTable(table, chain string) *Daemon {
	n.t.Helper()
	commands := n.t.TempDir() + "/commands"
	// The program holds the pipe's other end too, so its input never ends.
	owner := n.Start(nil, "/bin/sh", "-c", `mkfifo "$0"; exec 3<>"$0"; echo "$1" >&3; exec nft -i <&3`, commands,
		"table "+table+" { flags owner; chain "+chain+" { type filter hook forward priority 0; reject; }; }")
	Eventually(n.t, "table "+table, func() bool {
		_, err := n.Try("nft list chain " + table + " " + chain)
		return err == nil
	})
	return owner
}
