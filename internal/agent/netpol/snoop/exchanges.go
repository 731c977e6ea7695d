package snoop

import (
	"hash/maphash"
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

// exchanges follows the DNS packets of one pod, and finds the answers to its questions. Its zero value is ready for use.
type exchanges struct {
	// asked counts the questions that have had no answer, by their hashes. earlier is what asked was before the last call of age.
	asked, earlier map[uint64]int32
	connections    map[conversation]*connection
	// bytes is the memory that the connections take, and clock counts their segments.
	bytes int
	clock uint64
}

// conversation is a socket of the pod's, and the resolver that it talks to.
type conversation struct {
	pod, resolver netip.AddrPort
	tcp           bool
}

type connection struct {
	questions, answers stream
	// open says that the resolver has answered the SYN. Only that says where its messages start. If the pod's word were taken,
	// it could have some text inside an answer read as a message.
	open bool
	used uint64
}

const (
	maxQuestions       = 4096
	maxConnectionBytes = 512 << 10
	// connectionOverhead limits a pod to 512 connections.
	connectionOverhead = 1 << 10
)

func (c *connection) size() int { return connectionOverhead + c.questions.size() + c.answers.size() }

var seed = maphash.MakeSeed()

func hashOf(c conversation, q question) uint64 {
	return maphash.Comparable(seed, struct {
		conversation
		question
	}{c, q})
}

// age forgets the questions that were already waiting at its last call.
func (x *exchanges) age() { x.asked, x.earlier = nil, x.asked }

// sent takes a packet from the pod. It returns false if that must be dropped.
func (x *exchanges) sent(p packet) bool {
	key := conversation{p.from, p.to, p.tcp}
	ask := func(message []byte) {
		var parser dnsmessage.Parser
		if header, q, ok := parseQuestion(&parser, message); ok && !header.Response {
			x.expect(hashOf(key, q))
		}
	}
	if !p.tcp {
		ask(p.data)
		return true
	} else if p.flags&(flagSYN|flagACK) == flagSYN {
		p.sequence++
		if old := x.connections[key]; old == nil || old.questions.next != p.sequence {
			x.connect(key, p.sequence)
		}
	}
	if c := x.connections[key]; c != nil && (p.flags&flagRST != 0 || c.open && c.answers.missed(p)) {
		x.disconnect(key)
	}
	return x.pass(key, func(c *connection) bool { return c.questions.add(p.sequence, p.data, ask) })
}

// received takes a packet for the pod, and calls learn for each answer that it completes. It returns false if the packet must be
// dropped.
func (x *exchanges) received(p packet, learn func(answer)) bool {
	key := conversation{p.to, p.from, p.tcp}
	read := func(message []byte) {
		var parser dnsmessage.Parser
		header, q, ok := parseQuestion(&parser, message)
		if ok && header.Response && x.take(hashOf(key, q)) && header.RCode == dnsmessage.RCodeSuccess {
			if a := follow(q.name, parseRecords(&parser)); len(a.addresses) > 0 {
				learn(a)
			}
		}
	}
	if !p.tcp {
		read(p.data)
		return true
	}
	if c := x.connections[key]; c != nil && (p.flags&flagRST != 0 || c.questions.missed(p)) {
		x.disconnect(key)
	}
	finished := false
	kept := x.pass(key, func(c *connection) bool {
		if p.flags&flagSYN != 0 {
			if p.sequence++; !c.open {
				c.open, c.answers.next = true, p.sequence
			}
		}
		kept := !c.open || c.answers.add(p.sequence, p.data, read)
		finished = p.flags&flagFIN != 0 && c.answers.next == p.sequence+uint32(len(p.data))
		return kept
	})
	if finished {
		x.disconnect(key)
	}
	return kept
}

func (x *exchanges) expect(hash uint64) {
	if len(x.asked) >= maxQuestions {
		x.age()
	}
	if x.asked == nil {
		x.asked = map[uint64]int32{}
	}
	x.asked[hash]++
}

// take reports whether a question was waiting for its answer. One that was sent twice may get two.
func (x *exchanges) take(hash uint64) bool {
	for _, waiting := range []map[uint64]int32{x.earlier, x.asked} {
		if count := waiting[hash]; count > 1 {
			waiting[hash]--
			return true
		} else if count == 1 {
			delete(waiting, hash)
			return true
		}
	}
	return false
}

func (x *exchanges) connect(key conversation, next uint32) {
	if x.disconnect(key); x.connections == nil {
		x.connections = map[conversation]*connection{}
	}
	x.connections[key], x.bytes = &connection{questions: stream{next: next}}, x.bytes+connectionOverhead
}

func (x *exchanges) disconnect(key conversation) {
	if c := x.connections[key]; c != nil {
		x.bytes -= c.size()
		delete(x.connections, key)
	}
}

// pass gives a segment to its connection, if that is known. To make room, it forgets the connections that have been idle longest.
func (x *exchanges) pass(key conversation, add func(*connection) bool) bool {
	c := x.connections[key]
	if c == nil {
		return true
	}
	before := c.size()
	kept := add(c)
	x.clock++
	c.used, x.bytes = x.clock, x.bytes+c.size()-before
	for x.bytes > maxConnectionBytes {
		idlest, since := key, x.clock
		for other, one := range x.connections {
			if one.used < since {
				idlest, since = other, one.used
			}
		}
		x.disconnect(idlest)
	}
	return kept
}
