package podnetwork

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/agent/instance"
)

const (
	// cacheWriteInterval spaces out the writes, since a large cluster's cache has a megabyte.
	cacheWriteInterval = 2 * time.Second
	// replayAfter is long enough for a healthy cluster to answer.
	replayAfter = time.Second
)

// Cache is the cluster as an agent last routed it. It lets the next agent forward packets and repair routes while the cluster
// does not answer. The file is either current or absent, and never stale.
type Cache[T any] struct {
	slot *Slot
	// updates holds the next content to write.
	updates chan *T
}

// NewCache returns the cache of a slot's network.
func NewCache[T any](slot *Slot) *Cache[T] { return &Cache[T]{slot, make(chan *T, 1)} }

func (c *Cache[T]) name() string { return instance.ClusterCache(c.slot.Slot) }

// Load returns what the last agent has cached, or nil. It is not nil only if that agent has saved a node too.
func (c *Cache[T]) Load() *T {
	if content := new(T); c.slot.agent.Snapshot().Previous != nil && c.slot.agent.Ledger.LoadCache(c.name(), content) {
		return content
	}
	return nil
}

// Replace queues a write in place of any other, and never waits for the disk. nil deletes the file.
func (c *Cache[T]) Replace(content *T) {
	select {
	case <-c.updates:
	default:
	}
	c.updates <- content
}

// Start begins to keep the file, whose content is current. stop returns once the last update is written.
func (c *Cache[T]) Start(ctx context.Context, current *T) (stop func()) {
	var writing sync.WaitGroup
	writing.Go(func() { c.write(ctx, current) })
	return func() {
		close(c.updates)
		writing.Wait()
	}
}

// write deletes the stale file at each update, writes the new one after a pause, and puts it back if it is deleted.
// After ctx has ended it makes no pause.
func (c *Cache[T]) write(ctx context.Context, current *T) {
	book := c.slot.agent.Ledger
	var next time.Time
	for {
		select {
		case content, open := <-c.updates:
			if !open {
				return
			}
			current = content
			_ = book.DropCache(c.name()) // If this fails, the directory takes no other writes either.
		case <-time.After(agent.PollEvery):
		}
		if current == nil || book.HasCache(c.name()) {
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
		if len(c.updates) == 0 {
			book.StoreCache(c.name(), current)
			next = time.Now().Add(cacheWriteInterval)
		}
	}
}

// Replay makes rounds from the cache in place of a job's own, from when the cluster should have answered until stop has returned.
func Replay(ctx context.Context, job *agent.Job, round func(context.Context) error) (stop func()) {
	ctx, end := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		select {
		case <-ctx.Done():
		case <-time.After(replayAfter):
			slog.Info("the cluster has not answered; going by what it said last")
			agent.RunJobs(ctx, job.Substitute("stand-in", round))
		}
	})
	return func() {
		end()
		running.Wait()
	}
}
