"""The requests that the workloads send."""

from .client import Request

HOST = "r0.svc-0000.test"

# Chrome, following a link within a site that it is logged in to.
CHROME_HEADERS = (
    "Connection: keep-alive",
    'sec-ch-ua: "Google Chrome";v="131", "Chromium";v="131", "Not_A Brand";v="24"',
    "sec-ch-ua-mobile: ?0",
    'sec-ch-ua-platform: "Windows"',
    "Upgrade-Insecure-Requests: 1",
    "User-Agent: Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko)"
    " Chrome/131.0.0.0 Safari/537.36",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,"
    "image/apng,*/*;q=0.8,application/signed-exchange;v=b3;q=0.7",
    "Sec-Fetch-Site: same-origin",
    "Sec-Fetch-Mode: navigate",
    "Sec-Fetch-User: ?1",
    "Sec-Fetch-Dest: document",
    f"Referer: https://{HOST}/products?page=2",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Accept-Language: en-US,en;q=0.9",
    "Cookie: _ga=GA1.1.1234567890.1700000000; theme=dark; consent=necessary%2Cstatistics;"
    f" login={'0123456789abcdef' * 4}",
)

GRPC_HEADERS = (
    "content-type: application/grpc",
    "te: trailers",
    "user-agent: grpc-go/1.68.0",
    "grpc-accept-encoding: gzip",
    "grpc-timeout: 30S",
)
# gRPC's prefix for 100 uncompressed bytes, then a protobuf whose field 1 is a string of 98.
GRPC_MESSAGE = "\x00\x00\x00\x00\x64" + "\x0a\x62" + "m" * 98

SMALL = Request(HOST, "/small", reply_size=1024)
BROWSER = Request(HOST, "/small", reply_size=1024, headers=CHROME_HEADERS)
LARGE = Request(HOST, "/large", reply_size=64 * 1024)
POST = Request(HOST, "/small", reply_size=1024, body="p" * 1024)
UPLOAD = Request(HOST, "/upload", reply_size=16, body="u" * 64 * 1024)
CALL = Request(HOST, "/bench.Echo/Call", len(GRPC_MESSAGE), GRPC_MESSAGE, GRPC_HEADERS)
