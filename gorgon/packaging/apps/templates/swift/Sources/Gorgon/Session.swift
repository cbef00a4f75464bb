import CGorgon
import Foundation

/// The state of one conversation. Its calls run one after another, on a queue of its own.
///
/// Cancelling the task that reads a stream, or dropping the stream, ends that call after its current step.
public final class Session: @unchecked Sendable {
    private let model: Model
    private let handle: OpaquePointer?
    private let queue = DispatchQueue(label: "gorgon.session", qos: .userInitiated)

    public init(model: Model) throws {
        var handle: OpaquePointer?
        try check(gorgon_session_open(model.handle, &handle))
        self.model = model
        self.handle = handle
    }

    deinit {
        gorgon_session_close(handle)
    }

    /// Answers a conversation. Give all of it each time: the session computes only what it has not seen.
    public func chat(_ messages: [Message], options: Options = Options()) -> AsyncThrowingStream<Delta, Error> {
        stream { [self] call in
            try withCStrings(messages.flatMap { [$0.role, $0.content] }) { strings in
                let turns = messages.indices.map { gorgon_message(role: strings[2 * $0], content: strings[2 * $0 + 1]) }
                try options.withNative(defaults: model.defaults) { native in
                    try check(gorgon_chat(handle, turns, turns.count, native, onDelta, call))
                }
            }
        }
    }

    /// Continues raw text.
    public func generate(_ prompt: String, options: Options = Options()) -> AsyncThrowingStream<Delta, Error> {
        stream { [self] call in
            try withCStrings([prompt]) { strings in
                try options.withNative(defaults: model.defaults) { native in
                    try check(gorgon_generate(handle, strings[0], native, onDelta, call))
                }
            }
        }
    }

    /// Serves the JSON body of an OpenAI chat completion or completion. Yields each chunk if "stream" is true, and
    /// otherwise the whole response.
    public func request(_ json: String) -> AsyncThrowingStream<String, Error> {
        stream { [self] call in
            try withCStrings([json]) { strings in try check(gorgon_request(handle, strings[0], onJson, call)) }
        }
    }

    /// Forgets the conversation and gives its memory back, once earlier calls have ended. Answers never depend on this.
    public func reset() {
        queue.async { [self] in _ = gorgon_reset(handle) }
    }

    public var statistics: Statistics {
        var found = gorgon_statistics()
        found.size = MemoryLayout<gorgon_statistics>.size
        _ = gorgon_get_statistics(handle, &found)
        return Statistics(
            prefillSeconds: found.prefill_seconds, decodeSeconds: found.decode_seconds,
            promptTokens: Int(found.prompt_tokens), cachedTokens: Int(found.cached_tokens),
            generatedTokens: Int(found.generated_tokens), steps: Int(found.steps))
    }

    private func stream<Element: Sendable>(
        _ body: @escaping @Sendable (UnsafeMutableRawPointer) throws -> Void
    ) -> AsyncThrowingStream<Element, Error> {
        AsyncThrowingStream { continuation in
            let call = Call(continuation)
            continuation.onTermination = { @Sendable [weak call] _ in call?.cancel() }
            queue.async { [self] in
                do {
                    try call.run(on: handle) { try body(Unmanaged.passUnretained(call).toOpaque()) }
                    call.continuation.finish()
                } catch {
                    call.continuation.finish(throwing: error)
                }
            }
        }
    }
}

/// Ties a stream to its call, so that cancelling one stream never ends the session's next call.
private final class Call<Element: Sendable>: @unchecked Sendable {
    let continuation: AsyncThrowingStream<Element, Error>.Continuation
    private let lock = NSLock()
    private var cancelled = false
    private var session: OpaquePointer?  // while the call runs

    init(_ continuation: AsyncThrowingStream<Element, Error>.Continuation) {
        self.continuation = continuation
    }

    func run(on handle: OpaquePointer?, _ body: () throws -> Void) throws {
        defer { locked { session = nil } }
        let wanted: Bool = locked {
            session = handle
            return !cancelled
        }
        if wanted { try body() }
    }

    func cancel() {
        locked {
            cancelled = true
            if let session = session { gorgon_cancel(session) }
        }
    }

    /// Returns whether to go on.
    static func send(_ element: Element, to pointer: UnsafeMutableRawPointer?) -> Bool {
        let call = Unmanaged<Call>.fromOpaque(pointer!).takeUnretainedValue()
        call.continuation.yield(element)
        return call.locked { !call.cancelled }
    }

    private func locked<Result>(_ body: () -> Result) -> Result {
        lock.lock()
        defer { lock.unlock() }
        return body()
    }
}

private func onDelta(_ pointer: UnsafePointer<gorgon_delta>?, _ call: UnsafeMutableRawPointer?) -> Bool {
    let native = pointer!.pointee
    let delta = Delta(
        text: decode(native.text, count: native.text_length),
        tokens: Array(UnsafeBufferPointer(start: native.tokens, count: native.token_count)),
        finish: Delta.Finish(rawValue: Int(native.finish.rawValue)))
    return Call.send(delta, to: call)
}

private func onJson(_ json: UnsafePointer<CChar>?, _ length: Int, _ call: UnsafeMutableRawPointer?) -> Bool {
    Call.send(decode(json, count: length), to: call)
}
