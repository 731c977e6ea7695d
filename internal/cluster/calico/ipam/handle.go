package ipam

import (
	"context"
	"net/netip"
	"strings"

	"github.com/cleatnet/cleat/internal/cluster/kube"
)

// handle is the spec of an IPAMHandle, which leads from an owner to the blocks with its addresses.
type handle struct {
	ID      string               `json:"handleID"`
	Blocks  map[netip.Prefix]int `json:"block"`
	Deleted bool                 `json:"deleted"`
}

func (handle) kind() (name, resource string) { return "IPAMHandle", "ipamhandles" }
func (h handle) isDeleted() bool             { return h.Deleted }

// handleEditor changes one handle, and reads it only when it has to.
type handleEditor struct {
	api API
	id  string
	// known says that object is the handle as it is believed to be stored. It is nil then if there is none.
	known  bool
	object *object[handle]
}

func (h *handleEditor) load(ctx context.Context) (err error) {
	if !h.known {
		h.object, err = load[handle](ctx, h.api, strings.ToLower(h.id))
		h.known = err == nil
	}
	return err
}

// setCount stores how many addresses the handle has in a block. Unlike adding to the count, that can be repeated after a
// write whose outcome is unknown.
func (h *handleEditor) setCount(ctx context.Context, cidr netip.Prefix, count int) error {
	if h.id == "" {
		return nil
	}
	return retry(ctx, func() error {
		if err := h.load(ctx); err != nil {
			return err
		}
		o := h.object
		if o == nil {
			o = &object[handle]{meta: kube.Meta{Name: strings.ToLower(h.id)}, spec: handle{ID: h.id}}
		}
		if o.spec.Blocks[cidr] == count {
			return nil
		} else if o.spec.Blocks == nil {
			o.spec.Blocks = map[netip.Prefix]int{}
		}
		if o.spec.Blocks[cidr] = count; count == 0 {
			delete(o.spec.Blocks, cidr)
		}
		var err error
		if len(o.spec.Blocks) == 0 {
			h.object, err = nil, o.delete(ctx, h.api)
		} else {
			h.object, err = o, o.save(ctx, h.api)
		}
		h.known = err == nil
		return err
	})
}
