package main

import "github.com/anishathalye/porcupine"

type verb int

const (
	acquire verb = iota
	downgrade
	resume
	release
)

// step is one operation on one lock.
type step struct {
	verb  verb
	guard *guard
	token uint64
}

// lock is the state of a fenced lock of any kind.
type lock struct {
	// The exclusive holder's guard, or 0.
	holder  uint64
	readers int
	permits int
	// The greatest token of any holder, and of an exclusive one.
	lastToken, lastExclusiveToken uint64
	// The highest slot that is done.
	mark uint64
}

var fencedLock = porcupine.Model{
	Init: func() any { return lock{} },
	Step: func(state, input, _ any) (bool, any) {
		next := state.(lock)
		isLegal := next.apply(input.(step))
		return isLegal, next
	},
}

// apply changes the state, and tells whether the step was legal.
func (l *lock) apply(s step) bool {
	g, before := s.guard, *l
	switch s.verb {
	case acquire:
		return l.acquire(g, s.token)
	case downgrade:
		l.holder = 0
		l.readers++
		return before.holder == g.id
	case resume:
		l.holder = g.id
		return before.holder == g.style.Resumed.From && s.token == l.lastToken
	}
	switch {
	case g.style.Permits != nil:
		l.permits -= g.style.Permits.Permits
		return true
	case g.style.word == "read" || g.downgrading != 0:
		l.readers--
		return true
	}
	if g.isSlotDone {
		l.mark = max(l.mark, g.style.Once.Slot)
	}
	l.holder = 0
	return before.holder == g.id
}

func (l *lock) acquire(g *guard, token uint64) bool {
	before := *l
	l.lastToken = max(l.lastToken, token)
	if share := g.style.Permits; share != nil {
		l.permits += share.Permits
		return l.permits <= share.Capacity
	}
	if g.style.word == "read" {
		l.readers++
		return l.holder == 0 && token > l.lastExclusiveToken
	}
	l.holder, l.lastExclusiveToken = g.id, token
	isOpen := g.style.Once == nil || g.style.Once.Slot > l.mark
	return before.holder == 0 && l.readers == 0 && token > before.lastToken && isOpen
}
