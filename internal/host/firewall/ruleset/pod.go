package ruleset

import (
	"errors"
	"fmt"

	"github.com/google/nftables"

	"github.com/cleatnet/cleat/internal/base/kernel"
	"github.com/cleatnet/cleat/internal/host/firewall/nft"
	"github.com/cleatnet/cleat/internal/ledger"
)

// EnterPod opens a sandbox's namespace, or returns nil if its path no longer leads there.
func EnterPod(sandbox ledger.Sandbox) *kernel.Namespace {
	ns, err := kernel.OpenNamespace(sandbox.Path)
	if err != nil {
		return nil
	}
	id, _ := ns.ID()
	if identity, err := ns.Identity(); err != nil || !identity.Matches(sandbox.Identity) || sandbox.ID.Random() && id != sandbox.ID {
		ns.Close()
		return nil
	}
	return ns
}

// RemoveFromPod deletes the table of policies inside a container, if it has one.
func RemoveFromPod(book *ledger.Ledger, containerID string) error {
	table, found := book.PodTable(containerID)
	if !found {
		return nil
	}
	if ns := EnterPod(table.Sandbox); ns != nil {
		defer ns.Close()
		if err := ns.Do(deleteTable); err != nil {
			return fmt.Errorf("delete nftables table %s in %s: %w", nft.Policy, table.Sandbox.Path, err)
		}
	}
	return book.ForgetPodTable(containerID)
}

func deleteTable() error {
	var conn nft.Conn
	defer conn.Close()
	return conn.Commit(func(batch *nftables.Conn) error {
		batch.DelTable(batch.AddTable(tableOf(false))) // Adding it first lets the deletion succeed.
		return nil
	})
}

// RemoveFromPods deletes the tables inside all containers, and forgets whether the cluster has MultiNetworkPolicy.
func RemoveFromPods(book *ledger.Ledger) (err error) {
	for _, table := range book.PodTables() {
		err = errors.Join(err, RemoveFromPod(book, table.ContainerID))
	}
	return errors.Join(err, book.SetNoSecondaryPolicy(false))
}
