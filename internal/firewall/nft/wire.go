package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/kernel"
)

// Conn is a connection to nf_tables. It is opened on first use.
//
// The library writes. Reading is done here, attribute by attribute, because the
// library fails on whatever it does not know, and other programs' rules may be anything.
type Conn struct {
	library *nftables.Conn
	socket  *netlink.Conn
	deleted bool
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

// Close ends the connection. After a deletion, the release of any netfilter
// socket waits some 15 ms while the kernel frees what packets no longer see.
func (c *Conn) Close() {
	if c.library == nil {
		return
	}
	fd, closeSocket := -1, func() { _ = c.library.CloseLasting() }
	if raw, err := c.socket.SyscallConn(); err == nil && c.deleted {
		_ = raw.Control(func(own uintptr) { fd = int(own) })
	}
	if fd >= 0 {
		kernel.HandOver(fd, closeSocket)
	} else {
		closeSocket()
	}
	*c = Conn{}
}

// commit sends what fill queues, as one transaction.
func (c *Conn) commit(fill func(*nftables.Conn) error) error {
	err := c.open()
	if err == nil {
		err = fill(c.library)
	}
	if err == nil {
		err = c.library.Flush()
	}
	if err != nil {
		c.Close() // Unread answers would be taken for those to the next request.
	}
	return err
}

// attributes is a run of netlink attributes.
type attributes []byte

func (a attributes) all() iter.Seq2[uint16, attributes] {
	return func(yield func(uint16, attributes) bool) {
		for len(a) >= unix.SizeofNlAttr {
			length := int(binary.NativeEndian.Uint16(a))
			kind := binary.NativeEndian.Uint16(a[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if length < unix.SizeofNlAttr || length > len(a) || !yield(kind, a[unix.SizeofNlAttr:length]) {
				return
			}
			a = a[min(len(a), (length+3)&^3):]
		}
	}
}

// at follows a path of nested attributes, and returns nil where there is none.
func (a attributes) at(path ...uint16) attributes {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.all() {
		if kind == path[0] {
			return value.at(path[1:]...)
		}
	}
	return nil
}

func (a attributes) text() string { return strings.TrimRight(string(a), "\x00") }

func (a attributes) number() uint32 {
	if len(a) < 4 {
		return 0
	}
	return binary.BigEndian.Uint32(a)
}

// comment reads the user data of a rule or an element.
func (a attributes) comment() string {
	for len(a) >= 2 && len(a) >= 2+int(a[1]) {
		if userdata.Type(a[0]) == userdata.TypeComment {
			return a[2 : 2+int(a[1])].text()
		}
		a = a[2+int(a[1]):]
	}
	return ""
}

// object is a table, chain, rule, set or run of elements, as the kernel sent it.
type object struct {
	family nftables.TableFamily
	attributes
}

func named(kind uint16, name string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: []byte(name + "\x00")}
}

// ask sends one request. What does not exist gives an empty answer.
func (c *Conn) ask(kind uint16, flags netlink.HeaderFlags, family nftables.TableFamily, filter ...netlink.Attribute) ([]object, error) {
	encoded, err := netlink.MarshalAttributes(filter)
	if err != nil {
		return nil, err
	}
	for attempt := 1; ; attempt++ {
		if err := c.open(); err != nil {
			return nil, err
		}
		answers, err := c.socket.Execute(netlink.Message{
			Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
			Data:   append([]byte{byte(family), unix.NFNETLINK_V0, 0, 0}, encoded...),
		})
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

// Generation returns a number that every change to the ruleset raises by one.
func (c *Conn) Generation() (uint32, error) {
	answers, err := c.ask(unix.NFT_MSG_GETGEN, 0, nftables.TableFamilyUnspecified)
	if len(answers) == 0 {
		return 0, err
	}
	return answers[0].at(unix.NFTA_GEN_ID).number(), nil
}
