//! The middlewares and requests on which tagway is compared with Traefik.

pub struct Case {
    /// Each middleware is a type and its fields, separated by ` | `. `cookie` is the service's
    /// sticky cookie.
    pub middlewares: &'static [&'static str],
    /// Each request comes with the status that it must get. ` :80` after the target is the port in
    /// `Host`.
    pub requests: &'static [(u16, &'static str)],
}

pub const DIRECT: &[Case] = &[
    Case {
        middlewares: &["stripprefix prefixes=/a/, /api"],
        requests: &[
            (200, "GET /a/x?q=1"),
            (200, "GET /api"),
            (200, "GET /apix"),
            (200, "GET /api/a%2Fb%20c"),
            (200, "GET /b | X-Forwarded-Prefix: /forged"),
        ],
    },
    Case {
        middlewares: &["stripprefix prefixes=/a", "addprefix prefix=/b"],
        requests: &[(200, "GET /a"), (200, "GET /a/"), (200, "GET /a/x")],
    },
    Case {
        middlewares: &[
            "stripprefix prefixes=/a | forceSlash=true",
            "addprefix prefix=/b",
        ],
        requests: &[(200, "GET /a")],
    },
    Case {
        middlewares: &["stripprefix prefixes=/a", "stripprefix prefixes=/b"],
        requests: &[(200, "GET /a/b/c")],
    },
    Case {
        middlewares: &[
            "stripprefixregex regex=/v[0-9]+,/u/[a-z]+/",
            "addprefix prefix=/b",
        ],
        requests: &[
            (200, "GET /v12/x"),
            (200, "GET /v1"),
            (200, "GET /x/v1"),
            (200, "GET /u/ann/x"),
        ],
    },
    Case {
        middlewares: &["addprefix prefix=b/"],
        requests: &[(200, "GET /x?q")],
    },
    Case {
        middlewares: &["replacepath path=/new $1?"],
        requests: &[(200, "GET /old?q=1")],
    },
    Case {
        middlewares: &["replacepathregex regex=^/a/(.*) | replacement=/b/${1}x/$1"],
        requests: &[(200, "GET /a/c%2Fd?q"), (200, "GET /z")],
    },
    Case {
        middlewares: &["replacepathregex regex=o | replacement=0"],
        requests: &[(200, "GET /foo")],
    },
    Case {
        middlewares: &["replacepathregex regex=^/a | replacement="],
        requests: &[(200, "GET /a/b")],
    },
    Case {
        middlewares: &["redirectscheme scheme=https"],
        requests: &[
            (302, "GET /x?y=1"),
            (302, "GET / :8080"),
            (307, "POST /"),
            (307, "HEAD /"),
            (302, "GET / | X-Forwarded-Proto: https"),
        ],
    },
    Case {
        middlewares: &["redirectscheme scheme=https | port=8443 | permanent=true"],
        requests: &[(301, "GET /x :80"), (308, "PUT /")],
    },
    Case {
        middlewares: &["redirectscheme scheme=http"],
        requests: &[(200, "GET /"), (200, "GET / :80"), (302, "GET / :81")],
    },
    Case {
        middlewares: &[
            "headers customRequestHeaders.X-Forwarded-Proto=https",
            "redirectscheme scheme=https",
        ],
        requests: &[(200, "GET /")],
    },
    Case {
        middlewares: &[
            "redirectscheme scheme=https",
            "basicauth users=example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/",
        ],
        requests: &[(302, "GET /")],
    },
    Case {
        middlewares: &[
            "basicauth users=example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/",
            "redirectscheme scheme=https",
        ],
        requests: &[
            (401, "GET /"),
            (
                302,
                "GET / | Authorization: Basic ZXhhbXBsZTpleGFtcGxlLXBhc3M=",
            ),
        ],
    },
    Case {
        middlewares: &[
            "redirectregex regex=^http://([^/]*)/old/(.*) | replacement=https://$1/new/${2}",
        ],
        requests: &[(302, "GET /old/a?b :81"), (200, "GET /new")],
    },
    Case {
        middlewares: &[
            "stripprefix prefixes=/a",
            "redirectregex regex=^.*/b$ | replacement=/c | permanent=true",
        ],
        requests: &[(301, "GET /a/b"), (200, "GET /a/b?q")],
    },
    Case {
        middlewares: &[
            "headers customRequestHeaders.Host=other.test | customRequestHeaders.X-A=1 | customRequestHeaders.X-B= | customResponseHeaders.X-C=a, b",
        ],
        requests: &[(200, "GET / | X-A: 0 | X-B: 0")],
    },
    Case {
        middlewares: &[
            "headers frameDeny=true | contentTypeNosniff=true | browserXssFilter=true | stsSeconds=60 | referrerPolicy=same-origin",
            "headers contentSecurityPolicy=default-src 'self' | permissionsPolicy=camera=() | contentSecurityPolicyReportOnly=img-src *",
        ],
        requests: &[(200, "GET /")],
    },
    Case {
        middlewares: &[
            "headers frameDeny=true | customFrameOptionsValue=SAMEORIGIN | stsSeconds=60 | stsPreload=true | stsIncludeSubdomains=true | forceSTSHeader=true",
        ],
        requests: &[(200, "GET /")],
    },
    Case {
        middlewares: &[
            "headers stsSeconds=0 | forceSTSHeader=true | frameDeny=true | customResponseHeaders.X-Frame-Options=mine",
        ],
        requests: &[
            (200, "GET /"),
            (
                200,
                "OPTIONS / | Origin: http://a.test | Access-Control-Request-Method: PUT",
            ),
        ],
    },
    Case {
        middlewares: &["headers allowedHosts=other.test"],
        requests: &[(500, "GET /")],
    },
    Case {
        middlewares: &["headers allowedHosts=other.test | hostsProxyHeaders=X-Host"],
        requests: &[(200, "GET / | X-Host: OTHER.test")],
    },
    Case {
        middlewares: &[
            "headers accessControlAllowOriginList=http://a.test | accessControlAllowCredentials=true | accessControlExposeHeaders=X-A, X-B | customResponseHeaders.X-C=1 | frameDeny=true",
        ],
        requests: &[
            (
                200,
                "OPTIONS / | Origin: http://a.test | Access-Control-Request-Method: PUT",
            ),
            (200, "GET / | Origin: http://a.test"),
            (200, "GET / | Origin: http://b.test"),
        ],
    },
    Case {
        middlewares: &[
            "headers accessControlAllowOriginListRegex=^http://[ab]\\.test$ | accessControlAllowMethods=GET, PUT | accessControlAllowHeaders=* | accessControlMaxAge=9 | addVaryHeader=true",
            "basicauth users=example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/",
        ],
        requests: &[
            (
                200,
                "OPTIONS / | Origin: http://a.test | Access-Control-Request-Method: PUT",
            ),
            (401, "GET / | Origin: http://b.test"),
        ],
    },
    Case {
        middlewares: &[
            "headers accessControlAllowOriginList=* | accessControlAllowCredentials=true | addVaryHeader=true",
            "headers customResponseHeaders.Vary=Cookie",
        ],
        requests: &[
            (200, "GET /"),
            (200, "GET / | Origin: http://b.test"),
            (
                200,
                "OPTIONS / | Origin: http://a.test | Access-Control-Request-Method: PUT",
            ),
        ],
    },
    Case {
        middlewares: &["basicauth users=example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/,plain:text"],
        requests: &[
            (401, "GET /"),
            (
                200,
                "GET / | Authorization: Basic ZXhhbXBsZTpleGFtcGxlLXBhc3M=",
            ),
        ],
    },
    Case {
        middlewares: &[
            "headers customRequestHeaders.X-User=",
            "basicauth users=example:$apr1$example1$P2.UkcwpVdfjYed1CyEK5/ | realm=Staff only | removeHeader=true | headerField=X-User",
        ],
        requests: &[
            (401, "GET /"),
            (
                200,
                "GET / | Authorization: Basic ZXhhbXBsZTpleGFtcGxlLXBhc3M= | X-User: forged",
            ),
        ],
    },
    Case {
        middlewares: &["forwardauth address=AUTH | authResponseHeaders=X-Auth-Asked, X-Absent"],
        requests: &[
            (401, "POST /a?b"),
            (302, "GET / | X-Token: stale"),
            (
                200,
                "GET /a | X-Token: good | X-Other: 1 | X-Absent: forged",
            ),
        ],
    },
    Case {
        middlewares: &[
            "stripprefix prefixes=/a",
            "forwardauth address=AUTH | authResponseHeadersRegex=^X-Auth- | authRequestHeaders=X-Token | addAuthCookiesToResponse=session | preserveRequestMethod=true | preserveLocationHeader=true",
        ],
        requests: &[
            (
                200,
                "PUT /a/b | X-Token: good | X-Other: 1 | X-Auth-Role: forged | Content-Length: 0",
            ),
            (302, "GET / | X-Token: stale"),
        ],
    },
    Case {
        middlewares: &["forwardauth address=AUTH | authSigninURL=https://login.test/"],
        requests: &[(302, "GET /")],
    },
    Case {
        middlewares: &["ipallowlist sourceRange=10.0.0.0/8, 127.0.0.1"],
        requests: &[(200, "GET /")],
    },
    Case {
        middlewares: &["ipwhitelist sourceRange=10.0.0.0/8"],
        requests: &[(403, "GET / | X-Forwarded-For: 10.0.0.1")],
    },
    Case {
        middlewares: &[
            "ipallowlist sourceRange=0.0.0.0/0 | ipStrategy.depth=1 | rejectStatusCode=404",
        ],
        requests: &[(404, "GET / | X-Forwarded-For: 10.0.0.1")],
    },
    Case {
        middlewares: &["ratelimit average=1 | period=1h | burst=2"],
        requests: &[(200, "GET /"), (200, "GET /"), (429, "GET /")],
    },
    Case {
        middlewares: &[
            "ratelimit average=1 | period=3600 | sourceCriterion.requestHeaderName=X-Key",
        ],
        requests: &[(200, "GET / | X-Key: a"), (429, "GET / | X-Key: a")],
    },
    Case {
        middlewares: &[
            "ratelimit average=0",
            "inflightreq amount=9",
            "retry attempts=2",
        ],
        requests: &[(200, "GET /"), (200, "GET /")],
    },
    Case {
        middlewares: &["inflightreq amount=0"],
        requests: &[(429, "GET /")],
    },
    Case {
        middlewares: &["buffering maxRequestBodyBytes=4"],
        requests: &[(200, "POST / | body 1234"), (413, "POST / | body 12345")],
    },
    Case {
        middlewares: &["forwardauth address=AUTH | maxResponseBodySize=4"],
        requests: &[
            (200, "GET / | X-Token: good"),
            (401, "GET / | X-Token: wordy"),
        ],
    },
    Case {
        middlewares: &[
            "forwardauth address=AUTH | addAuthCookiesToResponse=session",
            "headers customResponseHeaders.X-A=1",
        ],
        requests: &[(200, "GET / | X-Token: good")],
    },
    Case {
        middlewares: &["stripprefix prefixes=/a b", "addprefix prefix=/c%d"],
        requests: &[(200, "GET /a%20b/x")],
    },
    Case {
        middlewares: &["encodedcharacters allowEncodedHash=true"],
        requests: &[
            (400, "GET /a%2fb"),
            (400, "GET /a%3Bb"),
            (200, "GET /a%23b%20?%2F"),
        ],
    },
    Case {
        middlewares: &["compress minResponseBodyBytes=9000 | encodings=br"],
        requests: &[
            (200, "GET /"),
            (200, "GET / | Accept-Encoding: br"),
            (200, "GET / | Accept-Encoding: gzip"),
        ],
    },
    Case {
        middlewares: &["compress minResponseBodyBytes=1 | excludedContentTypes=application/json"],
        requests: &[(200, "GET / | Accept-Encoding: gzip")],
    },
    Case {
        middlewares: &["compress minResponseBodyBytes=1 | includedContentTypes=text/html"],
        requests: &[(200, "GET / | Accept-Encoding: zstd")],
    },
    Case {
        middlewares: &["grpcweb allowOrigins=http://a.test"],
        requests: &[
            (200, "GET / | Origin: http://a.test"),
            (
                200,
                "OPTIONS / | Origin: http://a.test | Access-Control-Request-Method: POST | Access-Control-Request-Headers: X-Grpc-Web",
            ),
            (
                200,
                "OPTIONS / | Origin: http://b.test | Access-Control-Request-Method: POST | Access-Control-Request-Headers: x-grpc-web",
            ),
        ],
    },
    Case {
        middlewares: &["cookie httpOnly=true"],
        requests: &[(200, "GET /")],
    },
    Case {
        middlewares: &[
            "cookie name=my id | secure=true | sameSite=strict | maxAge=60 | path=/a | domain=a.test",
        ],
        requests: &[(200, "GET /")],
    },
];

pub const BEHIND_A_PROXY: &[Case] = &[
    Case {
        middlewares: &["ipallowlist sourceRange=10.0.0.0/8"],
        requests: &[(403, "GET / | X-Forwarded-For: 10.0.0.1")],
    },
    Case {
        middlewares: &["ipallowlist sourceRange=10.0.0.0/8 | ipStrategy.depth=2"],
        requests: &[
            (200, "GET / | X-Forwarded-For: 10.0.0.1, 192.0.2.1"),
            (403, "GET / | X-Forwarded-For: 192.0.2.1, 10.0.0.1"),
            (403, "GET / | X-Forwarded-For: 10.0.0.1"),
        ],
    },
    Case {
        middlewares: &["ipallowlist sourceRange=10.0.0.0/8 | ipStrategy.excludedIPs=192.0.2.0/24"],
        requests: &[
            (200, "GET / | X-Forwarded-For: 10.0.0.1, 192.0.2.1"),
            (403, "GET / | X-Forwarded-For: 10.0.0.1, 198.51.100.1"),
            (403, "GET / | X-Forwarded-For: 192.0.2.1"),
        ],
    },
    Case {
        middlewares: &[
            "ipallowlist sourceRange=2001:db8::,2001:db8:1::1 | ipStrategy.depth=1 | ipStrategy.ipv6Subnet=64",
        ],
        requests: &[
            (200, "GET / | X-Forwarded-For: 2001:db8::7"),
            (403, "GET / | X-Forwarded-For: 2001:db8:1::1"),
        ],
    },
    Case {
        middlewares: &["ratelimit average=1 | period=1h"],
        requests: &[
            (200, "GET / | X-Forwarded-For: 10.0.0.1"),
            (429, "GET / | X-Forwarded-For: 10.0.0.2"),
        ],
    },
    Case {
        middlewares: &["redirectscheme scheme=https"],
        requests: &[
            (200, "GET / | X-Forwarded-Proto: https"),
            (302, "GET / | X-Forwarded-Proto: http"),
        ],
    },
    Case {
        middlewares: &["headers stsSeconds=60 | sslProxyHeaders.X-Forwarded-Proto=https"],
        requests: &[(200, "GET / | X-Forwarded-Proto: https"), (200, "GET /")],
    },
    Case {
        middlewares: &["stripprefix prefixes=/a"],
        requests: &[(200, "GET /a/b | X-Forwarded-Prefix: /outer")],
    },
];
