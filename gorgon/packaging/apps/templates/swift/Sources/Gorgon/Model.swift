import CGorgon
import Foundation

/// An open bundle: weights, code and threads. They are freed with the last reference to it or to one of its sessions.
public final class Model: @unchecked Sendable {
    /// Changes the speed, never the answer.
    public enum Speculation: UInt32, Sendable {
        case auto, off, lookup, drafter
    }

    public let name: String
    public let quantization: String
    /// The instruction set in use.
    public let isa: String
    public let contextSize: Int

    let handle: OpaquePointer?
    let defaults: gorgon_options

    /// Reads from the disk, so call it off the main thread. Zero lets the runtime choose a setting.
    public init(
        bundle: URL, contextSize: Int = 0, maxMemory: UInt64 = 0, threads: Int = 0, speculation: Speculation = .auto
    ) throws {
        var settings = gorgon_model_options()
        settings.size = MemoryLayout<gorgon_model_options>.size
        settings.context_size = Int32(clamping: contextSize)
        settings.max_memory = maxMemory
        settings.threads = Int32(clamping: threads)
        settings.speculation = gorgon_speculation(rawValue: speculation.rawValue)
        var handle: OpaquePointer?
        try check(gorgon_open(bundle.path, &settings, &handle))

        var info = gorgon_model_info()
        var defaults = gorgon_options()
        info.size = MemoryLayout<gorgon_model_info>.size
        defaults.size = MemoryLayout<gorgon_options>.size
        do {
            try check(gorgon_get_model_info(handle, &info))
            try check(gorgon_default_options(handle, &defaults))
        } catch {
            gorgon_close(handle)
            throw error
        }
        self.handle = handle
        self.defaults = defaults
        self.name = String(cString: info.name)
        self.quantization = String(cString: info.quantization)
        self.isa = String(cString: info.isa)
        self.contextSize = Int(info.context_size)
    }

    deinit {
        gorgon_close(handle)
    }
}
