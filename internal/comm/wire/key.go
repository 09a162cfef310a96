package wire

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"math/big"
)

// Key lets the holders of one secret authenticate each other in TLS 1.3.
//
// They all derive the same Ed25519 key pair from it, and each end accepts only
// a peer that signs the handshake with that pair. So there are no certificates
// to manage, and TLS's own key exchange still gives forward secrecy.
type Key struct{ config *tls.Config }

// NewKey derives the key of one job, or of one group in it, from the secret.
func NewKey(secret, scope string) (Key, error) {
	const nameSize = 16
	derived, err := hkdf.Key(sha256.New, []byte(secret), []byte(greeting), scope, ed25519.SeedSize+nameSize)
	if err != nil {
		return Key{}, err
	}
	private := ed25519.NewKeyFromSeed(derived[:ed25519.SeedSize])
	public, name := private.Public().(ed25519.PublicKey), hex.EncodeToString(derived[ed25519.SeedSize:])
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	encoded, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return Key{}, err
	}
	certificate := &tls.Certificate{Certificate: [][]byte{encoded}, PrivateKey: private}
	return Key{&tls.Config{
		MinVersion: tls.VersionTLS13,
		ClientAuth: tls.RequireAnyClientCert,
		// VerifyConnection pins the key, in place of a chain to an authority.
		InsecureSkipVerify: true, //nolint:gosec // see above
		VerifyConnection: func(state tls.ConnectionState) error {
			if !public.Equal(state.PeerCertificates[0].PublicKey) {
				return ErrWrongKey
			}
			return nil
		},
		// The public key would let a stranger test guesses at the secret. So the
		// server shows it only to a client that knows its name, which is derived too.
		ServerName: name,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if subtle.ConstantTimeCompare([]byte(hello.ServerName), []byte(name)) != 1 {
				return nil, ErrWrongKey
			}
			return certificate, nil
		},
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil },
		// A ticket that nobody reads would turn a close into a reset, which drops data on its way.
		SessionTicketsDisabled:      true,
		DynamicRecordSizingDisabled: true,
	}}, nil
}
