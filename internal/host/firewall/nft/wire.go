package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/base/kernel"
)

// Conn is a connection to nf_tables. It is opened on first use.
//
// The library writes. Reading is done here, attribute by attribute, because the
// library fails on whatever it does not know, and other programs' rules may be anything.
type Conn struct {
	library *nftables.Conn
	socket  *netlink.Conn
	// chains caches every program's chains, as they were at the generation in listed.
	chains []object
	listed uint32
}

const (
	// A batch must fit the send buffer whole, and its answers the receive buffer.
	socketBufferBytes = 64 << 20
	answerTimeout     = 30 * time.Second
)

func (c *Conn) open() (err error) {
	if c.library == nil {
		c.library, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
			c.socket = socket
			return errors.Join(socket.SetReadBuffer(socketBufferBytes), socket.SetWriteBuffer(socketBufferBytes))
		}))
		if err != nil {
			return fmt.Errorf("connect to nftables: %w", err)
		}
	}
	return c.socket.SetDeadline(time.Now().Add(answerTimeout))
}

// Close ends the connection. After a deletion, even another program's, the release of any netfilter
// socket waits some 15 ms while the kernel frees what packets no longer see.
func (c *Conn) Close() {
	if c.library == nil {
		return
	}
	fd, closeSocket := -1, func() { _ = c.library.CloseLasting() }
	if raw, err := c.socket.SyscallConn(); err == nil {
		_ = raw.Control(func(own uintptr) { fd = int(own) })
	}
	if fd >= 0 {
		kernel.CloseInBackground(fd, closeSocket)
	} else {
		closeSocket()
	}
	*c = Conn{}
}

// Absent reports whether the kernel has no nf_tables and cannot load it. Such a kernel gives
// a whole transaction one answer, and Commit would wait for the others until its deadline.
func (c *Conn) Absent() bool {
	_, err := c.ask(unix.NFT_MSG_GETGEN, 0, nftables.TableFamilyUnspecified)
	return errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPROTONOSUPPORT)
}

// Commit sends what fill queues, as one transaction.
func (c *Conn) Commit(fill func(*nftables.Conn) error) error {
	err := c.open()
	if err == nil {
		err = fill(c.library)
	}
	if err == nil {
		err = c.library.Flush()
	}
	if err != nil {
		c.Close() // Unread answers would be mistaken for the answers to the next request.
	}
	return err
}

// Port returns the number by which the kernel's events name this connection as their sender.
func (c *Conn) Port() (uint32, error) {
	if err := c.open(); err != nil {
		return 0, err
	}
	return c.socket.PID(), nil
}

// TableOf returns the table that an event is about. The event that ends a transaction has none.
func TableOf(event kernel.Event) (id TableID, found bool) {
	if len(event.Data) < 4 || event.Type>>8 != unix.NFNL_SUBSYS_NFTABLES || event.Type&0xff == unix.NFT_MSG_NEWGEN {
		return id, false
	}
	// Every kind of object has its table's name under the same number.
	return TableID{nftables.TableFamily(event.Data[0]), kernel.Attributes(event.Data[4:]).At(unix.NFTA_TABLE_NAME).Text()}, true
}

// Counted returns the packets that the counters of a chain have seen.
func (c *Conn) Counted(id TableID, chain string) (packets uint64, err error) {
	rules, err := c.dumpChain(id, chain)
	for _, found := range rules {
		for _, expression := range found.At(unix.NFTA_RULE_EXPRESSIONS).All() {
			count := expression.At(unix.NFTA_EXPR_DATA, unix.NFTA_COUNTER_PACKETS)
			if expression.At(unix.NFTA_EXPR_NAME).Text() == "counter" && len(count) == 8 {
				packets += binary.BigEndian.Uint64(count)
			}
		}
	}
	return packets, err
}

// commentIn reads the user data of a rule or an element.
func commentIn(a kernel.Attributes) string {
	for len(a) >= 2 && len(a) >= 2+int(a[1]) {
		if userdata.Type(a[0]) == userdata.TypeComment {
			return a[2 : 2+int(a[1])].Text()
		}
		a = a[2+int(a[1]):]
	}
	return ""
}

// object is a table, chain, rule, set or run of elements, as the kernel sent it.
type object struct {
	family nftables.TableFamily
	kernel.Attributes
}

func named(kind uint16, name string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: []byte(name + "\x00")}
}

// message returns a request to netfilter.
func message(kind uint16, family nftables.TableFamily, resource byte, attributes ...netlink.Attribute) (netlink.Message, error) {
	encoded, err := netlink.MarshalAttributes(attributes)
	return netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(kind), Flags: netlink.Request},
		Data:   append([]byte{byte(family), unix.NFNETLINK_V0, 0, resource}, encoded...),
	}, err
}

// ask sends one request. What does not exist gives an empty answer.
func (c *Conn) ask(kind uint16, flags netlink.HeaderFlags, family nftables.TableFamily,
	filter ...netlink.Attribute) ([]object, error) {
	request, err := message(unix.NFNL_SUBSYS_NFTABLES<<8|kind, family, 0, filter...)
	if err != nil {
		return nil, err
	}
	request.Header.Flags |= flags
	for attempt := 1; ; attempt++ {
		if err := c.open(); err != nil {
			return nil, err
		}
		answers, err := c.socket.Execute(request)
		if errors.Is(err, unix.ENOENT) {
			return nil, nil
		} else if err != nil {
			c.Close()
			return nil, fmt.Errorf("read nftables: %w", err)
		}
		objects, disturbed := make([]object, 0, len(answers)), false
		for _, answer := range answers {
			disturbed = disturbed || answer.Header.Flags&netlink.DumpInterrupted != 0
			if len(answer.Data) > 4 {
				objects = append(objects, object{nftables.TableFamily(answer.Data[0]), answer.Data[4:]})
			}
		}
		if !disturbed {
			return objects, nil
		} else if attempt == 100 {
			return nil, errors.New("read nftables: another program keeps changing the ruleset")
		}
	}
}

// dumpChain lists the rules of a chain.
func (c *Conn) dumpChain(id TableID, chain string) ([]object, error) {
	return c.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.Family,
		named(unix.NFTA_RULE_TABLE, id.Name), named(unix.NFTA_RULE_CHAIN, chain))
}

// dumpElements lists the elements of a set. Each object has a run of them.
func (c *Conn) dumpElements(id TableID, set string) ([]object, error) {
	return c.ask(unix.NFT_MSG_GETSETELEM, netlink.Dump, id.Family,
		named(unix.NFTA_SET_ELEM_LIST_TABLE, id.Name), named(unix.NFTA_SET_ELEM_LIST_SET, set))
}

// Generation returns a number that every change to the ruleset raises by one.
func (c *Conn) Generation() (uint32, error) {
	answers, err := c.ask(unix.NFT_MSG_GETGEN, 0, nftables.TableFamilyUnspecified)
	if len(answers) == 0 {
		return 0, err
	}
	return answers[0].At(unix.NFTA_GEN_ID).Number(), nil
}
