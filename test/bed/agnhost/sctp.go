package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// This file does SCTP's four-way handshake (RFC 9260, section 5.1) on raw sockets, for a kernel that has no SCTP.
// The packets are real, and conntrack follows them. No data is sent, and a port with no server is silent.

// The types of chunk.
const (
	chunkInit       = 1
	chunkInitAck    = 2
	chunkAbort      = 6
	chunkCookieEcho = 10
	chunkCookieAck  = 11
)

const (
	headerSize      = 12
	chunkHeaderSize = 4
	// initSize is that of the fields of INIT and INIT ACK that come before their parameters.
	initSize             = 16
	parameterStateCookie = 7
)

var network = binary.BigEndian

// packet has one chunk.
type packet struct {
	from, to netip.AddrPort
	tag      uint32
	chunk    byte
	value    []byte
}

func (p packet) reply(tag uint32, chunk byte, value []byte) packet {
	return packet{from: p.to, to: p.from, tag: tag, chunk: chunk, value: value}
}

func (p packet) send(fd int) error {
	data := network.AppendUint16(nil, p.from.Port())
	data = network.AppendUint16(data, p.to.Port())
	data = network.AppendUint32(data, p.tag)
	data = append(data, 0, 0, 0, 0, p.chunk, 0)
	data = network.AppendUint16(data, uint16(chunkHeaderSize+len(p.value)))
	data = slices.Concat(data, p.value, make([]byte, -len(p.value)&3))
	binary.LittleEndian.PutUint32(data[8:], crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)))
	// A node has several addresses, and must answer from the one that was asked.
	source := unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: p.from.Addr().As4()})
	return unix.Sendmsg(fd, data, source, &unix.SockaddrInet4{Addr: p.to.Addr().As4()}, 0)
}

// receive returns a packet with no ports in place of one that is too short.
func receive(fd int) (packet, error) {
	data := make([]byte, 1500)
	size, err := unix.Read(fd, data)
	if err != nil {
		return packet{}, fmt.Errorf("receive: %w", err)
	}
	sctp := data[4*(data[0]&0xf) : size]
	if len(sctp) < headerSize+chunkHeaderSize {
		return packet{}, nil
	}
	return packet{
		from:  netip.AddrPortFrom(netip.AddrFrom4([4]byte(data[12:])), network.Uint16(sctp)),
		to:    netip.AddrPortFrom(netip.AddrFrom4([4]byte(data[16:])), network.Uint16(sctp[2:])),
		tag:   network.Uint32(sctp[4:]),
		chunk: sctp[headerSize],
		value: sctp[headerSize+chunkHeaderSize:],
	}, nil
}

// initValue offers a tag, a window of 64 KB, one stream each way, and the first sequence number.
func initValue(tag uint32) []byte {
	return append(network.AppendUint32(nil, tag), 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1)
}

func newTag() uint32 { return rand.Uint32() | 1 }

// stateCookie finds it in the value of an INIT ACK.
func stateCookie(value []byte) ([]byte, error) {
	for at := initSize; at+4 <= len(value); {
		size := int(network.Uint16(value[at+2:]))
		if size < 4 || at+size > len(value) {
			break
		} else if network.Uint16(value[at:]) == parameterStateCookie {
			return value[at+4 : at+size], nil
		}
		at += size + -size&3
	}
	return nil, fmt.Errorf("the INIT ACK %x has no cookie", value)
}

func openRawSCTP() (int, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_RAW, unix.IPPROTO_SCTP)
	if err != nil {
		return 0, fmt.Errorf("open a raw socket for SCTP: %w", err)
	}
	return fd, nil
}

func probeRawSCTP(server netip.AddrPort, timeout time.Duration) error {
	fd, err := openRawSCTP()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// Only a connected raw socket hears of ICMP's errors.
	if err := unix.Connect(fd, &unix.SockaddrInet4{Addr: server.Addr().As4()}); err != nil {
		return err
	}
	client, tag := netip.AddrPortFrom(netip.IPv4Unspecified(), 32768+rand.N[uint16](32768)), newTag()
	exchange := func(request packet, want byte) (packet, error) {
		if err := request.send(fd); err != nil {
			return packet{}, err
		}
		for {
			if err := await(fd, unix.POLLIN, &timeout); err != nil {
				return packet{}, err
			}
			switch answer, err := receive(fd); {
			case err != nil:
				return packet{}, err
			case answer.from != server || answer.to.Port() != client.Port() || answer.tag != tag:
			case answer.chunk == chunkAbort:
				return packet{}, unix.ECONNREFUSED
			case answer.chunk == want:
				return answer, nil
			}
		}
	}
	ack, err := exchange(packet{from: client, to: server, chunk: chunkInit, value: initValue(tag)}, chunkInitAck)
	if err != nil {
		return err
	}
	cookie, err := stateCookie(ack.value)
	if err != nil {
		return err
	}
	serverTag := network.Uint32(ack.value)
	if _, err := exchange(ack.reply(serverTag, chunkCookieEcho, cookie), chunkCookieAck); err != nil {
		return err
	}
	return ack.reply(serverTag, chunkAbort, nil).send(fd)
}

// serveRawSCTP keeps no state: the cookie is the client's tag.
func serveRawSCTP(port uint16) error {
	fd, err := openRawSCTP()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	for {
		p, err := receive(fd)
		if err != nil {
			return err
		} else if p.to.Port() != port || len(p.value) < 4 {
			continue
		}
		// The client reports an answer that is lost.
		switch clientTag := network.Uint32(p.value); p.chunk {
		case chunkInit:
			cookie := network.AppendUint32([]byte{0, parameterStateCookie, 0, 8}, clientTag)
			_ = p.reply(clientTag, chunkInitAck, append(initValue(newTag()), cookie...)).send(fd)
		case chunkCookieEcho:
			_ = p.reply(clientTag, chunkCookieAck, nil).send(fd)
		}
	}
}
